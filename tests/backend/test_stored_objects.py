"""A plugin's `stored_objects` may need an index that an unfinished save does not have."""

import shardkeep as sk
from shardkeep_backends.formats.native import NativeFormat
from support.steps import fill, resume, state_at


def test_an_unfinished_save_that_the_format_cannot_list_does_not_block_a_restart(tmp_path, monkeypatch):
    listed = NativeFormat.stored_objects

    def through_the_index(format):
        format.open()
        return listed(format)

    monkeypatch.setattr(NativeFormat, "stored_objects", through_the_index)
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1" / "data.bin").write_bytes(b"unfinished")
    assert sk.Checkpointer(tmp_path).restore(state_at(0)) is None
    fill(tmp_path, [1, 2], keep_last=2)
    assert resume(tmp_path) == (2, 0)
    assert (tmp_path / "step-1" / "data.bin").read_bytes() == b"unfinished"
