import numpy as np
import pytest
import torch

from sat_ext.records.tensors import TensorFormat


@pytest.mark.parametrize("one_entry", [False, True])
def test_any_tensors_come_back_and_old_facts_are_migrated(tmp_path, device, one_entry):
    weight = torch.rand(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    tensors = {"a": weight, "tied": weight, "half": weight.bfloat16()[:, 1], "none": weight[:0]}
    tensors |= {"step": torch.tensor(3), "mask": weight > 0.5}
    TensorFormat("thing", one_entry=one_entry).write(tmp_path / "f", tensors, {"n": 1})
    steps = [lambda facts: {"n": facts["n"] + 1}, lambda facts: {"n": facts["n"] * 10}]
    later = TensorFormat("thing", steps, one_entry=one_entry)
    read, facts = later.read(tmp_path / "f")
    torch.testing.assert_close(read, tensors, rtol=0, atol=0, check_device=False)
    assert facts == {"n": 20}
    later.write(tmp_path / "f", tensors, facts)
    assert later.read(tmp_path / "f")[1] == facts
    with pytest.raises(ValueError, match=r"format version 3.*upgrade sat_ext"):
        TensorFormat("thing", one_entry=one_entry).read(tmp_path / "f")


def test_damage_and_other_kinds_are_named(tmp_path):
    path, kind = tmp_path / "f", TensorFormat("thing", [lambda _: {}], library="numpy")
    TensorFormat("thing", library="numpy").write(path, {"a": np.ones((9, 9)).T}, {})
    with pytest.raises(ValueError, match="not a model saved by sat_ext"):
        TensorFormat("model").read(path)
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-8] + bytes(8), b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            kind.read(path)
