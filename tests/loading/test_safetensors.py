import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from litert_lm.errors import ModelFormatError, ModelNotFoundError, UnsupportedModelError
from litert_lm.loading.safetensors import read_file, read_folder

VALUES = np.arange(-300, 300).reshape(20, 30) % 64 / 8


def write_index(folder, **weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_are_read_only_views_of_the_file(dtype, tmp_path):
    save_file({"w": VALUES.astype(dtype)}, tmp_path / "model.safetensors")
    tensor = read_folder(tmp_path)["w"]
    assert tensor.dtype == dtype and not tensor.flags.writeable and not tensor.flags.owndata
    np.testing.assert_array_equal(tensor.astype(np.float64), VALUES)


def test_shards(tmp_path):
    write_index(tmp_path, a="one.safetensors", b="two.safetensors")
    save_file({"a": np.float32([1])}, tmp_path / "one.safetensors")
    with pytest.raises(ModelNotFoundError, match=r"two\.safetensors is missing; download"):
        read_folder(tmp_path)
    save_file({"b": np.float32([2])}, tmp_path / "two.safetensors")
    assert {name: tensor.item() for name, tensor in read_folder(tmp_path).items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "shard", ["../outside.safetensors", "..\\outside.safetensors", "C:outside", "{parent}/outside"]
)
def test_a_shard_cannot_leave_its_folder(shard, tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({"a": np.float32([1])}, tmp_path / "outside.safetensors")
    write_index(folder, a=shard.format(parent=tmp_path))
    with pytest.raises(ModelFormatError, match="outside its folder"):
        read_folder(folder)


@pytest.mark.parametrize("share", [0.001, 0.01, 0.5, 0.99])
def test_a_cut_download(share, tmp_path):
    save_file({"w": VALUES.astype(np.float32)}, path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ModelFormatError, match=r"model\.safetensors is cut short.*download it again"):
        read_file(path)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"dtype": "F8_E4M3"}, UnsupportedModelError),
        ({"shape": [3]}, ModelFormatError),
        ({"shape": [-1, -2]}, ModelFormatError),
        ({"shape": ["2"]}, ModelFormatError),
        ({"shape": [2**60] * 100_000}, ModelFormatError),
        ({"data_offsets": [-8, 0]}, ModelFormatError),
        ({"data_offsets": None}, ModelFormatError),
    ],
)
def test_a_bad_entry(change, error, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(error, match=r"model\.safetensors"):
        read_file(path)
