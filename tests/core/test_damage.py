"""Damage to any part of any model's file is found as it is loaded."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from tests.core.edits import edits
from tests.core.test_saving import read, write
from tests.zoo import FRAME, MAKERS, answer, fitted, tiny_network
from torchens import load
from torchens.core.component import from_json_tensor, json_tensor

# Whole numbers that only describe the fit, and that nothing looks anything up by.
_RECORDS = "rows_", "fold_marks_", "codes_"


def saved(name, tmp_path):
    fitted(name).save(path := tmp_path / "model")
    return path, *read(path)


def loaded(name, path):
    return load(path, modules=tiny_network if name in ("network", "deep") else None)


def with_state(tensors, key, name, value):
    state = json.loads(tensors[key].numpy().tobytes())
    pairs = state["attributes"]["dict"]
    state["attributes"]["dict"] = [[own, value if own == name else old] for own, old in pairs]
    return tensors | {key: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize("name", MAKERS)
def test_an_index_out_of_range_is_refused(name, tmp_path):
    path, header, tensors = saved(name, tmp_path)
    loaded(name, path)
    for key, tensor in tensors.items():
        is_index = tensor.dtype in (torch.int32, torch.int64) and not key.endswith(_RECORDS)
        if is_index and tensor.numel():
            damaged = tensor.clone()
            damaged.view(-1)[-1] = 10**8
            write(path, header, tensors | {key: damaged})
            with pytest.raises(ValueError, match="Cannot load"):
                loaded(name, path)


@pytest.mark.parametrize("part", ["body.weight_0", "body.last_biases", "features.median"])
def test_layers_that_do_not_fit_together_are_refused(part, tmp_path):
    path, header, tensors = saved("mlp", tmp_path)
    key = f"networks_.0.{part}"
    own = tensors[key]
    for changed in own[..., :-1].clone(), torch.cat([own, own], min(1, own.dim() - 1)):
        write(path, header, tensors | {key: changed})
        with pytest.raises(ValueError, match="damaged"):
            load(path)


@pytest.mark.parametrize("name", ["neighbours", "vote"])
def test_a_wrong_number_of_classes_is_refused(name, tmp_path):
    path, header, tensors = saved(name, tmp_path)
    write(path, header, with_state(tensors, "_extra_state", "n_classes_", 10**9))
    with pytest.raises(ValueError, match="another number of classes"):
        load(path)


def test_an_overstated_depth_makes_no_endless_walk(tmp_path):
    path, header, tensors = saved("tree", tmp_path)
    write(path, header, with_state(tensors, "trees_._extra_state", "depth", 10**9))
    assert (answer(load(path), FRAME) == answer(fitted("tree").cpu(), FRAME)).all()


@pytest.mark.parametrize("name", [name for name in MAKERS if name not in ("network", "deep")])
def test_an_edit_under_a_matching_checksum_is_refused_or_leaves_a_model_that_answers(
    name, tmp_path
):
    path, header, tensors = saved(name, tmp_path)
    possible = [pair for pair in edits(header, tensors) if "'schema'" not in pair[0]]
    for label, edit in random.Random(0).sample(possible, 6):
        write(path, *edit())
        try:
            model = load(path)
        except ValueError as error:
            assert str(error).startswith("Cannot load"), label  # noqa: PT017
        else:
            assert len(answer(model, FRAME[:9])) == 9, label


def test_a_changed_bit_or_a_cut_anywhere_is_refused(tmp_path):
    path, rng = saved("boosting", tmp_path)[0], random.Random(0)
    whole = path.read_bytes()
    for place in rng.sample(range(len(whole)), 150):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << rng.randrange(8)
        for damaged in flipped, whole[:place]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="Cannot load"):
                load(path)


def test_a_file_without_its_checksum_is_refused(tmp_path):
    path, header, tensors = saved("tree", tmp_path)
    save_file(tensors, path, {"torchens": json.dumps(header)})
    with pytest.raises(ValueError, match="checksum"):
        load(path)


def test_a_file_cannot_have_a_factory_make_a_vast_network(tmp_path):
    path, header, tensors = saved("network", tmp_path)
    key = "networks_.0.body._extra_state"
    state = from_json_tensor(tensors[key]) | {"sizes": [10**12, 1]}
    write(path, header, tensors | {key: json_tensor(state)})
    with pytest.raises(ValueError, match="none of `modules` has its layers and shapes"):
        loaded("network", path)


def test_a_file_cannot_ask_for_a_vast_array(tmp_path):
    path, header, tensors = saved("tree", tmp_path)

    def with_labels_of(dtype):
        labels = {"array": [["ash", "elm", "oak"], dtype]}
        write(path, header, with_state(tensors, "_extra_state", "classes_", labels))
        return load(path)

    assert with_labels_of("<U50000000").classes_.nbytes == 3 * 3 * 4
    with pytest.raises(ValueError, match="unknown type"):
        with_labels_of("(3000,3000)f8")


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', "[" * 10**5], ids=len)
def test_a_header_that_describes_no_model_is_refused(text, tmp_path):
    path, _, tensors = saved("tree", tmp_path)
    save_file(tensors, path, {"torchens": text})
    with pytest.raises(ValueError, match=r"Cannot load .*damaged"):
        load(path)
