"""Whole models, in which only matrix products, convolution and attention may be left to libraries."""

import pytest
import torch
from counts import SOME
from models import download, padded_batch, random_model

from flyback.testing import assert_compiles, instantiate_device_type_tests, instantiate_parametrized_tests, parametrize
from flyback.testing._assert_compiles import counting

transformers = pytest.importorskip("transformers")

NO_FALLBACK = {"fallback": "error"}


def assert_compiles_whole(model, *args, **kwargs):
    assert_compiles(model.eval(), *args, kwargs=kwargs, kernels=SOME, options=NO_FALLBACK)


def generate(model, prompt, cache, tokens, **options):
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache_implementation=cache,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_generates_as_eager(model, prompt, cache, tokens=5):
    """Near-ties may flip a token, so the compiled run is made to follow eager's, and their logits are compared."""
    eager = generate(model, prompt, cache, tokens)
    follow = lambda row, so_far: [eager.sequences[row, len(so_far)].item()]
    model.forward = torch.compile(model.forward, backend="flyback", fullgraph=True, options=NO_FALLBACK)
    with counting() as counts:
        got = generate(model, prompt, cache, tokens, prefix_allowed_tokens_fn=follow)
    assert counts.kernel_launches > 0
    assert counts.fallback_calls == 0
    ours, theirs = torch.stack(got.logits), torch.stack(eager.logits)
    assert (ours - theirs).norm() / theirs.norm() < (1e-5 if model.dtype == torch.float32 else 3e-2)
    return ours.argmax(-1), theirs.argmax(-1)


def largest_allocation(device, call):
    """In bytes. On a GPU it is the rise in the peak, which is no smaller."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    return max(event.cpu_memory_usage for event in profile.events())


class TestModels:
    @parametrize("name", ["gpt2", "llama", "bert", "vit", "resnet"])
    def test_random_weights(self, device, name):
        model = random_model(name, device)
        if name in ("vit", "resnet"):
            side = 64 if (name, device) == ("resnet", "cpu") else 224
            assert_compiles_whole(model, torch.randn(2, 3, side, side).to(next(model.parameters())))
        else:
            cache = {} if name == "bert" else {"use_cache": False}
            assert_compiles_whole(model, **padded_batch(device, 500), **cache)

    @parametrize("cache", ["dynamic", "static"])
    @parametrize("name", ["gpt2", "llama"])
    def test_generate_with_random_weights(self, device, name, cache):
        assert_generates_as_eager(random_model(name, device), torch.randint(3, 500, (2, 7), device=device), cache)

    @torch.no_grad()
    def test_static_cache_is_updated_in_place_and_never_copied(self, device):
        def step(keys, position, new):
            keys.index_copy_(2, position, new * 2)
            return (new @ keys.transpose(2, 3)).amax()

        keys = torch.zeros(1, 4, 8192, 128, device=device)
        position, new = torch.tensor([5], device=device), torch.ones(1, 4, 1, 128, device=device)
        compiled = torch.compile(step, backend="flyback", fullgraph=True, options=NO_FALLBACK)
        assert compiled(keys, position, new) == 256
        assert keys.count_nonzero() == keys[:, :, 5].count_nonzero() == 512
        assert largest_allocation(device, lambda: compiled(keys, position + 1, new)) < keys.nbytes / 8

    @parametrize("name", ["gpt2", "llama"])
    @torch.no_grad()
    def test_decoding_never_copies_a_static_cache(self, device, name):
        model = random_model(name, device)
        cache = transformers.StaticCache(model.config, max_cache_len=1000)
        model(torch.randint(500, (16, 4), device=device), past_key_values=cache)
        addresses = [layer.keys.data_ptr() for layer in cache.layers]
        compiled = torch.compile(model, backend="flyback", fullgraph=True, options=NO_FALLBACK)
        decode = lambda: compiled(torch.randint(500, (16, 1), device=device), past_key_values=cache)
        decode()
        largest = largest_allocation(device, decode)
        assert [layer.keys.data_ptr() for layer in cache.layers] == addresses
        assert cache.layers[-1].keys[0, 0].any(-1).nonzero().flatten().tolist() == list(range(6))
        # Llama's own code repeats its grouped keys, which takes more memory than a copy would.
        assert name == "llama" or largest < cache.layers[0].keys.nbytes / 2


instantiate_device_type_tests(TestModels, globals())


@instantiate_parametrized_tests
class TestPretrainedGeneration:
    @pytest.mark.pretrained
    @parametrize("cache", ["dynamic", "static"])
    def test_pretrained_distilgpt2_generates(self, cache):
        name = "distilbert/distilgpt2"
        tokens = download(transformers.AutoTokenizer.from_pretrained, name)(
            "The tide came in over the", return_tensors="pt"
        )
        model = download(transformers.AutoModelForCausalLM.from_pretrained, name)
        ours, theirs = assert_generates_as_eager(model, tokens.input_ids, cache, tokens=12)
        assert torch.equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained_distilgpt2():
    name = "distilbert/distilgpt2"
    tokens = download(transformers.AutoTokenizer.from_pretrained, name)(
        "The tide came in over the", return_tensors="pt"
    )
    assert_compiles_whole(download(transformers.AutoModelForCausalLM.from_pretrained, name), **tokens, use_cache=False)


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained_bert_with_a_padded_batch():
    name = "google-bert/bert-base-uncased"
    sentences = ["Short.", "This sentence is a good deal longer than the first one, so the first is padded."]
    tokens = download(transformers.AutoTokenizer.from_pretrained, name)(sentences, padding=True, return_tensors="pt")
    assert_compiles_whole(download(transformers.AutoModel.from_pretrained, name), **tokens)


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained_vit():
    model = download(transformers.AutoModelForImageClassification.from_pretrained, "google/vit-base-patch16-224")
    assert_compiles_whole(model, torch.randn(1, 3, 224, 224))


@pytest.mark.pretrained
def test_pretrained_resnet():
    model = download(pytest.importorskip("timm").create_model, "resnet18.a1_in1k", pretrained=True)
    assert_compiles_whole(model, torch.randn(1, 3, 224, 224))
