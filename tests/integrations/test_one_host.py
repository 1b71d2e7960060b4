import pytest
import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.integrations.named_saves import NamedSaves
from shardkeep.integrations.one_host import options_for

SIZE = 1 << 20


@pytest.mark.parametrize(
    ("local_size", "options", "times"),
    [("2", None, 2), ("1", None, 1), (None, None, 1), ("2", {"exchange": True}, 1)],
)
def test_only_replicas_on_one_host_each_read_a_folder(ranks, tmp_path, local_size, options, times):
    def body(rank):
        saved = {f"w{n}": torch.full((SIZE // 16,), float(n)) for n in range(4)}
        loaded = {key: torch.zeros_like(tensor) for key, tensor in saved.items()}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WORLD_SIZE", str(dist.get_world_size()))
            patch.delenv("LOCAL_WORLD_SIZE", raising=False)
            if local_size:
                patch.setenv("LOCAL_WORLD_SIZE", local_size)
            sk.save(tmp_path / "saved", saved)
            report = NamedSaves(False, 10, options).load(str(tmp_path / "saved"), loaded)
        torch.testing.assert_close(loaded, saved)
        return report.bytes

    assert sum(ranks.run(2, body)) == pytest.approx(times * SIZE, rel=0.05)


def test_replicas_on_one_host_share_a_download():
    assert options_for("s3://bucket/run", None, one_host=True) == {}
