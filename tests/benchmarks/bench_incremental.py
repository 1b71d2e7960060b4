"""Incremental saves beside full ones, and LoRA checkpoints. BENCH_PARTS picks "saves" or "lora"."""

import os
import shutil
from itertools import count

import torch

import shardkeep as sk
from benchmarks.harness import MIB, llama_state, minio_server, race, report, scratch

PARTS = os.environ.get("BENCH_PARTS", "saves lora").split()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smallest_share(state, share):
    """The tensors that train: the smallest ones, up to `share` of the state's bytes."""
    chosen, left = [], share * sum(tensor.nbytes for tensor in state.values())
    for tensor in sorted(state.values(), key=lambda tensor: tensor.nbytes):
        if (left := left - tensor.nbytes) >= 0:
            chosen.append(tensor)
    return chosen


def saves(title, root, state, share, target, options=None):
    trained, numbers, reports = smallest_share(state, share), count(), {}

    def save(name, **keywords):
        earlier = reports.get(name)
        reports[name] = sk.save(f"{root}/{next(numbers)}", state, options=options, **keywords)
        stale.extend([earlier.uri] if earlier else [])

    def train(name):
        while stale:
            sk.delete(stale.pop(), options=options)
        for tensor in trained:
            tensor.view(torch.int16).add_(1)
        os.sync()

    stale = []
    save("shardkeep")
    contenders = {
        "shardkeep": lambda: save("shardkeep", base=reports["shardkeep"].uri),
        "our full save": lambda: save("full"),
    }
    report(f"{title}, {1 - share:.0%} frozen", race(contenders, before=train), {"our full": target})
    changed = sum(tensor.nbytes for tensor in trained)
    print(
        f"  changed {changed / MIB:.1f} MiB, and wrote {reports['shardkeep'].bytes / changed:.3f} times that"
    )
    for uri in (*stale, *(last.uri for last in reports.values())):
        sk.delete(uri, options=options)


def lora(root):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    print("\nFive LoRA checkpoints of SmolLM2-135M, with AdamW's state")
    for name, weights, incremental in [
        ("whole", model, False),
        ("incremental", model, True),
        ("Trainable", sk.Trainable(model), False),
    ]:
        pauses = []
        with sk.Checkpointer(root / name, incremental=incremental) as checkpointer:
            for step in range(5):
                tokens = torch.randint(1000, (1, 8))
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                state = {"model": weights, "optimizer": optimizer}
                timed = race({name: lambda: checkpointer.save(step, state)}, repeats=1, warm_up=False)  # noqa: B023
                pauses.append(timed[name])
                checkpointer.wait()
        files = {
            path.stat().st_ino: path.stat().st_size for path in (root / name).rglob("*") if path.is_file()
        }
        print(
            f"  {name:<14}{sum(files.values()) / 1e6:8.1f} MB on disk, median pause {sorted(pauses)[2]:.3f} s"
        )
        shutil.rmtree(root / name)


def main():
    with scratch() as root:
        if "saves" in PARTS:
            small = {f"t{n}": torch.randn(128, 1024).bfloat16() for n in range(4096)}
            for title, state in (("Llama", llama_state()), ("4,096 tensors of 256 KiB", small)):
                saves(title, root, state, 0.05, 4)
                saves(title, root, state, 1, 1 / 1.1)
            with minio_server() as server:
                saves("Llama on MinIO", server.uri(), llama_state(), 0.05, 4, server.options)
        if "lora" in PARTS:
            lora(root)
