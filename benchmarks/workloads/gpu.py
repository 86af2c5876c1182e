"""GPT-2 and ResNet-50 on a GPU, beside torch. They need no network: the weights are random.

These are workloads where NVIDIA's driver is installed, or where BENCHMARK_DEVICE names a kind of device.
With `cpu`, that tries them without a GPU. Everything computes in f32, so torch is denied TF32 too.
"""

import os
import shutil
import tempfile
from functools import partial

import numpy as np

from benchmarks.harness import Workload, measure

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda" if shutil.which("nvidia-smi") else None)
ON_CPU = DEVICE == "cpu"
PEERS = ["torch", "torch.compile", "torch.compile with graphs"][: 2 if ON_CPU else 3]
OURS = ["cospan on jax", "cospan on torch"]

BATCH, PROMPT, NEW_TOKENS = (2, 16, 4) if ON_CPU else (32, 512, 64)
LAYERS, DEPTHS = (1, [1, 1, 1, 1]) if ON_CPU else (12, [3, 4, 6, 3])
RATE = 1e-3


def _torch():
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    return torch


def _gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    # Wide weights, so that the best token is clear and is not always the last one.
    config = GPT2Config(n_layer=LAYERS, initializer_range=0.1, use_cache=False)
    return GPT2LMHeadModel(config).eval(), np.random.default_rng(0).integers(0, 50257, (1, PROMPT))


def _resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    images = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)
    return ResNetForImageClassification(ResNetConfig(depths=DEPTHS, num_labels=1000)).eval(), images


def _device(peer):
    return f"{peer.split()[-1]}:{DEVICE}"


def _placed(peer, array):
    if peer.endswith("jax"):
        import jax

        return jax.device_put(array.astype("i4") if array.dtype == "i8" else array, jax.devices(DEVICE)[0])
    return _torch().from_numpy(array).to(DEVICE)


def _compiled(peer, function):
    if peer == "torch":
        return function
    return _torch().compile(function, mode="reduce-overhead" if peer.endswith("graphs") else None)


def _loaded(module, peer):
    import cospan as cs

    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        model = cs.models.load(folder, device=_device(peer))
        return model.replace(params={path: np.array(array) for path, array in model.params.items()})


def forward(make, peer):
    """The logits stay on the device. Fetching their last row waits for them."""
    import cospan as cs

    torch = _torch()
    module, x = make()
    with torch.no_grad():
        expected = module(torch.from_numpy(x)).logits.numpy()[..., -1, :]
    there = _placed(peer, x)
    if peer in OURS:
        diagram, params = cs.from_torch(module, x.astype(str(there.dtype).removeprefix("torch.")))
        fast = diagram.compile(params=params, device=_device(peer))
    else:
        fast = torch.no_grad()(_compiled(peer, module.to(DEVICE)))

    def check(row):
        np.testing.assert_allclose(row, expected, atol=1e-3 * abs(expected).max())

    def run():
        row = fast(there)["logits"][..., -1, :]
        return np.asarray(row if peer.endswith("jax") else row.cpu())

    return measure(run, check=check)


def write(peer):
    """Greedy generation with a key-value cache."""
    torch = _torch()
    module, ids = _gpt2()
    ids = ids[:, :16]
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "use_cache": True}

    def generate(device):
        return module.generate(torch.from_numpy(ids).to(device), **options)[0, ids.shape[1] :].tolist()

    expected = generate("cpu")
    if peer in OURS:
        model = _loaded(module, peer)

        def run():
            return list(model.tokens(ids[0].tolist(), NEW_TOKENS, ignore_eos=True))
    else:
        module.to(DEVICE)
        if peer != "torch":
            options |= {"cache_implementation": "static", "disable_compile": True}
            module.forward = _compiled(peer, module.forward)
        run = partial(generate, DEVICE)

    def check(written):
        assert written[:8] == expected[:8]

    return measure(run, check=check)


def train(peer):
    """A step of SGD on ResNet-50, with batch statistics. Fetching the loss waits for it."""
    import cospan as cs

    torch = _torch()
    (module, images), labels = _resnet(), np.arange(BATCH)
    batch = _placed(peer, images), _placed(peer, labels)
    if peer in OURS:
        diagram, params = cs.from_torch(module, images)
        loss = cs.trace(lambda x, y: cs.nn.cross_entropy(diagram(x)["logits"], y))
        optimizer = cs.optim.SGD(RATE)
        start = {0: params, 1: optimizer.init(params)}
        step = cs.optim.training_step(loss, optimizer)
        fast = step.compile(*start.values(), *batch, state={0: 0, 1: 1}, device=_device(peer))
        fast.set_state(start)

        def run():
            return float(fast(*batch))

    with torch.no_grad():
        expected = module.train()(torch.from_numpy(images), labels=torch.from_numpy(labels)).loss.item()
    if peer not in OURS:
        theirs, sgd = _compiled(peer, module.to(DEVICE)), torch.optim.SGD(module.parameters(), RATE)

        def run():
            sgd.zero_grad()
            (loss := theirs(batch[0], labels=batch[1]).loss).backward()
            sgd.step()
            return loss.item()

    return measure(run, check=lambda loss: np.testing.assert_allclose(loss, expected, rtol=1e-3))


_RUNS = {
    "gpu-read": partial(forward, _gpt2),
    "gpu-write": write,
    "gpu-resnet50": partial(forward, _resnet),
    "gpu-train": train,
}
WORKLOADS = {name: Workload(run, PEERS, OURS) for name, run in _RUNS.items() if DEVICE}
