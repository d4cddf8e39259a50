import pytest
import torch

from python_tests.toys import halfspace
from sat_ext import universal_robustness
from sat_ext.evaluation.outputs import model_id
from sat_ext.models import describe_model, load_model

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def write(path, weight, shape, bias=None, last="Identity", dtype="float"):
    """A linear model on images of `shape`, whose weights are in the order of that shape."""
    bias = torch.zeros(len(weight)) if bias is None else bias
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        linear ({dtype}[{",".join(map(str, shape))}] x) => (float[{shape[0]},{len(weight)}] y) {{
            cast = Cast<to = 1>(x)
            flat = Flatten(cast)
            z = Gemm<transB = 1>(flat, w, b)
            y = {last}(z)
        }}""")
    for name, tensor in (("w", weight.flatten(1)), ("b", bias)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.detach().numpy(), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_any_batch_size_and_layout_give_the_same_logits(tmp_path, batch, layout, device):
    weight, x = torch.randn(5, 3, 6, 7), torch.rand(9, 3, 6, 7)
    stored = weight if layout == "NCHW" else weight.permute(0, 2, 3, 1)
    path = write(tmp_path / "m.onnx", stored, [batch, *stored.shape[1:]])
    model, about = load_model(path, mean=[0.5], std=[0.25])
    assert (about.classes, about.channels, about.size, about.trained) == (5, 3, (6, 7), True)
    assert describe_model(str(path)).size == (6, 7)
    expected = ((x - 0.5) / 0.25).flatten(1) @ weight.flatten(1).T
    torch.testing.assert_close(model.to(device)(x.to(device)).cpu(), expected, atol=1e-4, rtol=0)


def test_a_file_that_takes_bytes_is_given_grey_levels(tmp_path):
    weight, levels = torch.randn(2, 1, 4, 4), torch.randint(256, (3, 1, 4, 4))
    model, _ = load_model(write(tmp_path / "m.onnx", weight, ["N", 1, 4, 4], dtype="uint8"))
    expected = levels.float().flatten(1) @ weight.flatten(1).T
    torch.testing.assert_close(model(levels / 255), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("last", ["Identity", "Softmax", "Sigmoid"])
def test_the_radius_is_found_from_logits_or_probabilities(tmp_path, last):
    plain, fit, test, distances = halfspace()
    rows = slice(last == "Sigmoid", None)
    weight, bias = plain[1].weight[rows], plain[1].bias[rows]
    model, _ = load_model(write(tmp_path / "m.onnx", weight, ["N", 1, 4, 4], bias, last))
    result = universal_robustness(model, fit, test, budget=6000)
    assert result.eps == pytest.approx(distances.quantile(0.75).item(), rel=0.15)
    assert result.perturbation.method == "scores" and not result.reliable


def test_files_with_other_weights_are_other_models(tmp_path):
    paths = (write(tmp_path / f"{n}.onnx", torch.randn(2, 16), ["N", 1, 4, 4]) for n in "ab")
    assert len({model_id(load_model(path)[0]) for path in paths}) == 2


def test_bad_files_and_images_are_refused_by_their_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        load_model(str(tmp_path / "m.onnx"))
    (tmp_path / "m.onnx").write_text("version https://git-lfs")
    with pytest.raises(ValueError, match="not a readable ONNX model"):
        load_model(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="one batch of images"):
        load_model(write(tmp_path / "m.onnx", torch.randn(2, 16), ["N", 16]))
    path = write(tmp_path / "m.onnx", torch.randn(2, 16), ["N", 1, 4, 4])
    with pytest.raises(ValueError, match=r"takes images of \(1, 4, 4\), not \(1, 8, 8\)"):
        load_model(path)[0](torch.rand(2, 1, 8, 8))
    with pytest.raises(ValueError, match="has its own weights"):
        load_model(path, path)
