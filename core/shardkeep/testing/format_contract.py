"""The conformance suite for format plugins."""

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

import shardkeep as sk
from shardkeep.testing.forked import on_ranks
from shardkeep.testing.plain_store import Storage, files_of, plain_store
from shardkeep.testing.samples import blank, differences, sharded, tensors


@dataclass(frozen=True)
class FormatUnderTest:
    """The format under test, at one location."""

    name: str
    path: Path
    options: Mapping[str, Any]
    storage: Storage

    @property
    def uri(self) -> str:
        return f"{self.name}+plain://{self.path}"

    def save(self, state: Any, *, overwrite: bool = False, **options: Any) -> None:
        sk.save(self.uri, state, overwrite=overwrite, timeout=60, options={**self.options, **options})

    def load(self, state: Any, **options: Any) -> None:
        sk.load(self.uri, state, timeout=60, options={**self.options, **options})

    def read(self) -> dict[str, Any]:
        return sk.read(self.uri, options=self.options)

    def refuses(self, state: Any, key: str) -> bool:
        """Try to save `state`, and return whether the format refused it.

        A refusal must be a plain `CheckpointError` that names `key`, and must leave no checkpoint.
        """
        try:
            self.save(state)
        except sk.CheckpointError as error:
            assert type(error) is sk.CheckpointError and error.__cause__ is None, f"not a refusal: {error!r}"
            assert key in str(error)
            with pytest.raises(sk.CheckpointNotFoundError):
                self.read()
            return True
        return False

    def clear(self) -> None:
        for file in files_of(self.path):
            file.unlink()


class FormatContract:
    """Subclass it as `Test...`, and define the fixture `format_name`.

    class TestMyFormat(FormatContract):
        @pytest.fixture
        def format_name(self):
            return "mine"
    """

    dtypes: Sequence[torch.dtype] = (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
    """The dtypes that the format must store. It may refuse others, but must not alter them."""
    checksums: bool = False
    """Set it to True for a format whose `verify` finds any changed byte of a tensor."""
    atomic_overwrite: bool = True
    """Set it to False for a format that documents that a failed overwrite may leave no checkpoint."""

    @pytest.fixture
    def format_options(self) -> Mapping[str, Any]:
        """Override this if the format needs options."""
        return {}

    @pytest.fixture
    def subject(
        self, format_name: str, format_options: Mapping[str, Any], tmp_path: Path
    ) -> Iterator[FormatUnderTest]:
        with plain_store() as storage:
            yield FormatUnderTest(format_name, tmp_path / "checkpoint", format_options, storage)

    def test_tensors_come_back_bit_for_bit(self, subject: FormatUnderTest) -> None:
        state = tensors() | {f"as_{str(dtype)[6:]}": _noise(dtype, 3, 5) for dtype in self.dtypes}
        grid = torch.arange(24.0).view(4, 6)
        state |= {
            "scalar": grid[1, 1].clone(),
            "empty": torch.zeros(0, 3),
            "turned": grid.t(),
            "gaps": grid[:, ::2],
        }
        subject.save(state)
        assert differences(subject.read(), state) == []
        subject.load(loaded := blank(state))
        assert differences(loaded, state) == []
        described = sk.inspect(subject.uri, options=subject.options).tensors
        assert described == {k: sk.TensorInfo(tuple(t.shape), str(t.dtype)[6:]) for k, t in state.items()}
        sk.verify(subject.uri, options=subject.options)

    @pytest.mark.parametrize("dtype", [torch.complex128, torch.float8_e5m2, torch.uint16], ids=str)
    def test_a_rare_dtype_is_kept_or_refused(self, subject: FormatUnderTest, dtype: torch.dtype) -> None:
        state = tensors() | {"rare": _noise(dtype, 6)}
        assert subject.refuses(state, "rare") or differences(subject.read(), state) == []

    def test_values_are_kept_or_refused(self, subject: FormatUnderTest) -> None:
        state = {**tensors(), "step": 7, "notes": {"betas": (0.9, float("inf")), "raw": b"\0", "none": None}}
        if not subject.refuses(state, "step"):
            subject.load(loaded := {**blank(tensors()), "step": 0, "notes": {}})
            assert differences(loaded, state) == []

    def test_nested_and_tied_tensors_load_into_a_model(self, subject: FormatUnderTest) -> None:
        def model() -> nn.Module:
            layers = nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), nn.LayerNorm(4))
            for parameter in layers.parameters():
                nn.init.normal_(parameter)
            layers[2].weight = layers[0].weight
            return layers

        saved, loaded = model(), model()
        subject.save({"model": saved, **tensors()})
        subject.load({"model": loaded, **tensors()})
        assert differences(loaded.state_dict(), saved.state_dict()) == []

    def test_a_tensor_may_be_larger_than_the_memory_budget(self, subject: FormatUnderTest) -> None:
        state = {"large": torch.arange(4_500_000.0).view(3, -1), **tensors()}
        subject.save(state, memory_budget="16MiB")
        subject.load(loaded := blank(state), memory_budget="16MiB")
        assert differences(loaded, state) == []

    def test_several_ranks_save_and_any_number_load(self, subject: FormatUnderTest) -> None:
        def save_and_reshard(rank: int) -> list[str]:
            subject.save(sharded(tensors(), 0))
            subject.load(loaded := sharded(blank(tensors()), 1))
            return differences(loaded, sharded(tensors(), 1))

        assert on_ranks(2, save_and_reshard) == [[], []]
        assert differences(subject.read(), tensors()) == []

    def test_per_rank_state_is_kept_or_refused(self, subject: FormatUnderTest) -> None:
        def save_and_load(rank: int) -> bool:
            if subject.refuses({**tensors(), "mine": sk.PerRank(torch.full((3,), rank + 1))}, "mine"):
                return True
            subject.load({"mine": (mine := sk.PerRank(torch.zeros(3, dtype=torch.int64)))})
            return bool((mine.value == rank + 1).all())

        assert on_ranks(2, save_and_load) == [True, True]

    def test_it_is_detected_wherever_it_is_moved(self, subject: FormatUnderTest, tmp_path: Path) -> None:
        subject.save(tensors())
        moved = shutil.move(subject.path, tmp_path / "moved")
        assert sk.inspect(moved).format == subject.name
        assert differences(sk.read(moved), tensors()) == []

    def test_it_finds_no_checkpoint_where_there_is_none(self, subject: FormatUnderTest) -> None:
        with pytest.raises(sk.CheckpointNotFoundError):
            subject.read()
        subject.path.mkdir()
        (subject.path / "notes.txt").write_text("Not a checkpoint.")
        with pytest.raises(sk.CheckpointNotFoundError):
            subject.read()
        with pytest.raises(sk.CheckpointNotFoundError, match="no committed checkpoint"):
            sk.inspect(subject.path)

    def test_it_converts_to_and_from_another_format(self, subject: FormatUnderTest, tmp_path: Path) -> None:
        sk.save(tmp_path / "source", tensors())
        sk.convert(tmp_path / "source", subject.uri, dst_options=subject.options)
        sk.convert(subject.uri, tmp_path / "copy", src_options=subject.options)
        assert differences(sk.read(tmp_path / "copy"), tensors()) == []

    def test_only_an_overwrite_replaces_a_checkpoint(self, subject: FormatUnderTest) -> None:
        subject.save(tensors(1))
        with pytest.raises(sk.CheckpointExistsError):
            subject.save(tensors(2))
        assert differences(subject.read(), tensors(1)) == []
        smaller = {name: tensor for name, tensor in tensors(2).items() if name != "rows"}
        subject.save(smaller, overwrite=True)
        assert differences(subject.read(), smaller) == []
        assert sum(file.stat().st_size for file in files_of(subject.path)) < tensors()["rows"].nbytes

    def test_an_overwrite_leaves_foreign_files_alone(self, subject: FormatUnderTest) -> None:
        subject.save(tensors(1))
        folder = subject.path if subject.path.is_dir() else subject.path.parent
        foreign = [folder / "notes.txt", folder / "logs" / "0.log"]
        for file in foreign:
            file.parent.mkdir(exist_ok=True)
            file.write_text("Somebody else's.")
        subject.save(tensors(2), overwrite=True)
        assert [file.exists() and file.read_text() for file in foreign] == ["Somebody else's."] * 2

    @pytest.mark.parametrize("overwrite", [False, True])
    def test_a_crash_at_any_put_leaves_the_old_or_the_new(
        self, subject: FormatUnderTest, overwrite: bool
    ) -> None:
        for number in itertools.count():
            subject.clear()
            if overwrite:
                subject.save(tensors(1))
            with subject.storage.failing_from_put(number):
                try:
                    subject.save(tensors(2), overwrite=overwrite)
                except sk.BackendError:
                    assert subject.storage.has_failed
                else:
                    assert differences(subject.read(), tensors(2)) == []
                    return
            try:
                left = subject.read()
            except sk.CorruptCheckpointError as error:
                pytest.fail(f"A crash at put {number} left a damaged checkpoint: {error}")
            except sk.CheckpointNotFoundError:
                assert not (overwrite and self.atomic_overwrite), f"a crash at put {number} lost the old one"
            else:
                assert not differences(left, tensors(1)) or not differences(left, tensors(2))
            subject.save(tensors(3), overwrite=True)
            assert differences(subject.read(), tensors(3)) == []

    def test_a_damaged_object_never_reads_as_other_data(self, subject: FormatUnderTest) -> None:
        subject.save(tensors())
        for number, file in enumerate(files_of(subject.path)):
            data = file.read_bytes()
            for damaged in (data[: len(data) // 2], None):
                if damaged is None:
                    file.unlink()
                else:
                    file.write_bytes(damaged)
                try:
                    subject.load(loaded := blank(tensors()))
                    assert differences(loaded, tensors()) == []
                    assert number > 0, "it reads the same without its largest object"
                except (sk.CorruptCheckpointError, sk.CheckpointNotFoundError):
                    pass
            file.write_bytes(data)

    def test_a_changed_byte_is_found_if_there_are_checksums(self, subject: FormatUnderTest) -> None:
        subject.save(tensors())
        file = files_of(subject.path)[0]
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
        try:
            sk.verify(subject.uri, options=subject.options)
        except sk.CorruptCheckpointError:
            return
        assert not self.checksums, "verify passed a changed byte"


def _noise(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Return a tensor of random bits, so that a conversion through another dtype changes it."""
    generator = torch.Generator().manual_seed(0)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, size, dtype=torch.uint8, generator=generator).view(dtype)
