import re
from pathlib import Path

import numpy as np
import pytest

import sporeling
from tests.cpu.cases import sample
from tests.session.models import model

cl = pytest.importorskip("pyopencl")

from sporeling.opencl import Tensor  # noqa: E402

SQUARE = model("square (float[a, b, c, d] x) => (float[a, b, c, d] y) { y = Mul(x, x) }")
CROSSING = model("""
    crossing (float[n, n] x) => (float[n, n] y, float z, float[n, n] w) { y = Mul(x, x)  z = Det(y)  w = Mul(y, z) }
""")


@pytest.fixture(scope="module")
def queue(device):
    return cl.CommandQueue(device.context, device.handle)


@pytest.fixture(scope="module")
def square(device):
    return sporeling.Session(SQUARE, devices=[("opencl", {"context": device.context})])


def buffer(device, array, flags=cl.mem_flags.READ_WRITE):
    return Tensor(
        cl.Buffer(device.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=array), array.shape, array.dtype
    )


def image(device, pixels, kind):
    if not device.handle.image_support:
        pytest.skip("the device has no images")
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    form = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, kind))
    return cl.create_image(device.context, flags, form, pixels.shape[1::-1], hostbuf=pixels)


@pytest.mark.parametrize("flags", ["READ_WRITE", "WRITE_ONLY"])
def test_buffers_never_pass_the_host(square, device, queue, flags, monkeypatch):
    x = sample(1, 2, 3, 4)
    given, wanted = buffer(device, x, cl.mem_flags.READ_ONLY), buffer(device, x * 0, getattr(cl.mem_flags, flags))
    copies, copy = [], cl.enqueue_copy
    monkeypatch.setattr(cl, "enqueue_copy", lambda *sides, **rest: (copies.extend(sides), copy(*sides, **rest))[1])
    assert square.run({"x": given}, out={"y": wanted}) == {"y": wanted}
    assert not any(isinstance(side, np.ndarray) for side in copies) and bool(copies) == (flags == "WRITE_ONLY")

    np.testing.assert_array_equal(square.run([x + 1])["y"], (x + 1) ** 2)  # and leaves the caller's memory alone
    copy(queue, result := np.empty_like(x), wanted.memory)
    np.testing.assert_array_equal(result, x * x)
    np.testing.assert_array_equal(given.read(), x)


def test_images_in_and_out(square, device, queue):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    source, target = image(device, pixels, "UNORM_INT8"), image(device, result := sample(5, 7, 4), "FLOAT")
    expected = (pixels[..., :3].astype(np.float32) / 255) ** 2

    planes = square.run([Tensor(source, (1, 3, 5, 7), channels_first=True)])["y"]
    np.testing.assert_allclose(planes[0].transpose(1, 2, 0), expected, rtol=1e-6)
    square.run([expected[None]], out={"y": Tensor(target, (1, 5, 7, 3))})
    cl.enqueue_copy(queue, result, target, origin=(0, 0), region=(7, 5))
    np.testing.assert_array_equal(result, np.dstack([expected**2, np.ones((5, 7))]))


@pytest.mark.slow
def test_images_of_integers(device):
    pixels = sample(3, 2, 4, dtype="u1")
    tensor = Tensor(image(device, pixels, "UNSIGNED_INT8"), pixels.shape, "uint8")
    np.testing.assert_array_equal(tensor.read(), pixels)
    tensor.write(pixels + 200)
    np.testing.assert_array_equal(tensor.read(), pixels + 200)


@pytest.mark.parametrize("devices", [["opencl", "reference"], ["reference"]], ids=str)
def test_plans_that_leave_the_device(device, devices):
    x = sample(3, 3)
    out = {"y": buffer(device, x), "z": buffer(device, x[0, 0, ...]), "w": buffer(device, x)}
    session = sporeling.Session(CROSSING, devices=devices)
    assert session.run([buffer(device, x)], out=out) == out
    assert {step.device for step in session.plan.steps} == set(devices)
    determinant = np.linalg.det(x * x)
    for tensor, expected in zip(out.values(), [x * x, determinant, x * x * determinant]):
        np.testing.assert_allclose(tensor.read(), expected, rtol=1e-5)


def test_what_does_not_fit_is_named(square, device):
    x = sample(1, 2, 3, 4)
    good = buffer(device, x)
    bad_runs = {
        r"output 'y' is float32\[1, 2, 3, 4\], but its tensor in `out` is float32\[2\]": {
            "y": buffer(device, sample(2))
        },
        "no output 'z'": {"z": buffer(device, x)},
        "shares memory": {"y": Tensor(good.memory.get_sub_region(0, x.nbytes), x.shape)},
        "or a sporeling.opencl.Tensor, got list": {"y": x.tolist()},
        "may not write": {"y": buffer(device, x, cl.mem_flags.READ_ONLY)},
    }
    for message, out in bad_runs.items():
        with pytest.raises(sporeling.InputError, match=message):
            square.run([good], out=out)
    with pytest.raises(sporeling.InputError, match=r"input 'x'.*int32"):
        square.run([Tensor(good.memory, x.shape, "int32")])
    other = cl.Context([device.handle])
    with pytest.raises(sporeling.DeviceError, match="another OpenCL context"):
        square.run([Tensor(cl.Buffer(other, 0, x.nbytes), x.shape)])

    picture = image(device, sample(2, 3, 4), "FLOAT")
    bad_tensors = {
        "takes 100 bytes; the buffer has 96": (good.memory, [25]),
        "got ndarray": (x, x.shape),
        "cannot hold": (good.memory, [-1]),
        r"has the shape \[1, ..., 2, 3, 1 to 4\], not \[3, 2, 4\]": (picture, [3, 2, 4]),
        "gives float32, not uint8": (picture, [2, 3, 4], "uint8"),
    }
    for message, arguments in bad_tensors.items():
        with pytest.raises(sporeling.InputError, match=message):
            Tensor(*arguments)


def test_the_example_in_the_manual(device, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "opencl.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Tensor" in code)
    text = "m (float[1, 3, 224, 224] image) => (float[1, 3, 224, 224] mask) { mask = Mul(image, image) }"
    (tmp_path / "model.onnx").write_bytes(model(text))
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    np.testing.assert_allclose(names["mask"].read(), np.full((1, 3, 224, 224), 0.04), rtol=1e-6)
