"""Ports of four recorded graphs in stock NNX. Each takes the name of a mistake to plant."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class EncoderLayer(nnx.Module):
    def __init__(self, width, heads, inner, rngs, mistake):
        self.mistake = mistake
        heads = heads * 2 if mistake == "heads" else heads
        self.mha = nnx.MultiHeadAttention(heads, width, decode=False, dropout_rate=0.1, rngs=rngs)
        self.norm1 = nnx.LayerNorm(width, epsilon=1e-12, rngs=rngs)
        self.up, self.down = nnx.Linear(width, inner, rngs=rngs), nnx.Linear(inner, width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=1e-5 if mistake == "last epsilon" else 1e-12, rngs=rngs)

    def __call__(self, x, mask):
        attended = self.mha(x, mask=mask)
        x = self.norm1(attended if self.mistake == "residual" else x + attended)
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=self.mistake != "gelu")))


class Bert(nnx.Module):
    def __init__(self, mistake=None, words=48, width=16, heads=2, inner=32, depth=1, length=32):
        self.mistake, rngs = mistake, nnx.Rngs(0)
        self.tokens = nnx.Embed(words, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.segments = nnx.Embed(2, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, epsilon=1e-6 if mistake == "epsilon" else 1e-12, rngs=rngs)
        self.layers = nnx.List([EncoderLayer(width, heads, inner, rngs, mistake) for _ in range(depth)])
        self.pool, self.classify = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, ids, mask, segments):
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))
        x = self.norm(x if self.mistake == "segments" else x + self.segments(segments))
        queries = mask if self.mistake == "padded queries" else jnp.ones_like(mask)
        mask = nnx.make_attention_mask(queries, 1 - mask if self.mistake == "inverted mask" else mask)
        for layer in self.layers:
            x = layer(x, None if self.mistake == "no mask" else mask)
        pooled = self.pool(x[:, 0])
        return self.classify(pooled if self.mistake == "pooler" else jnp.tanh(pooled))


def bert_logits(model, batch):
    return model(batch["input_ids"], batch["input_mask"], batch["segment_ids"])


def bert_loss(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(
        bert_logits(model, batch), batch["label_ids"]
    ).mean()


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, rngs, padding=None, epsilon=1e-5):
        padding = padding or size // 2
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs
        )
        self.bn = nnx.BatchNorm(outputs, momentum=0.9, epsilon=epsilon, rngs=rngs)

    def __call__(self, x):
        return self.bn(self.conv(x))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, width, stride, rngs, mistake=None):
        self.stride, self.mistake = stride, mistake
        self.reduce = ConvNorm(inputs, width, 1, 1, rngs, epsilon=1e-3 if mistake == "epsilon" else 1e-5)
        self.spatial = ConvNorm(width, width, 3, stride, rngs, "SAME" if mistake == "padding" else None)
        self.expand = ConvNorm(width, 4 * width, 1, 1, rngs)
        self.project = ConvNorm(inputs, 4 * width, 1, stride, rngs) if inputs != 4 * width else None

    def __call__(self, x):
        y = self.expand(nnx.relu(self.spatial(nnx.relu(self.reduce(x)))))
        skip = self.project(x) if self.project else x[:, :: self.stride, :: self.stride]
        return nnx.relu(y) + skip if self.mistake == "early relu" else nnx.relu(y + skip)


class ResNet(nnx.Module):
    def __init__(self, mistake=None):
        self.mistake, rngs = mistake, nnx.Rngs(0)
        self.stem = ConvNorm(3, 64, 7, 2, rngs, "SAME" if mistake == "stem padding" else None)
        self.units = nnx.Sequential(
            Bottleneck(64, 4, 1, rngs), Bottleneck(16, 4, 2, rngs, mistake), Bottleneck(16, 8, 1, rngs)
        )
        self.fc = nnx.Linear(32, 5, rngs=rngs)
        if mistake == "moving averages":
            self.eval()

    def __call__(self, images):
        pool = nnx.avg_pool if self.mistake == "pool" else nnx.max_pool
        x = pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), "SAME")
        return self.fc(self.units(x).mean((1, 2)))


def resnet_loss(model, batch):
    labels = optax.smooth_labels(
        jax.nn.one_hot(batch["label"], 5), 0 if model.mistake == "smoothing" else 0.1
    )
    kernels = [x.kernel[...] for _, x in nnx.iter_modules(model) if isinstance(x, nnx.Conv | nnx.Linear)]
    decay = 1e-3 * sum(jnp.sum(kernel**2) / 2 for kernel in kernels)
    return optax.softmax_cross_entropy(model(batch["image"]), labels).mean() + decay


class Cell(nnx.Module):
    def __init__(self, rngs, mistake):
        self.mistake, self.gates = mistake, nnx.Linear(8 + 16, 4 * 16, rngs=rngs)

    def __call__(self, state, x):
        c, h = state
        i, g, f, o = jnp.split(self.gates(jnp.concatenate([x, h], -1)), 4, -1)
        c = nnx.sigmoid(f if self.mistake == "forget bias" else f + 1) * c + nnx.sigmoid(i) * jnp.tanh(g)
        h = nnx.sigmoid(o) * (c if self.mistake == "no tanh" else jnp.tanh(c))
        return (c, h), h


class Lstm(nnx.Module):
    """With one of Flax's cells, or else with its own."""

    def __init__(self, words, mistake=None, cell=None):
        self.mistake, rngs = mistake, nnx.Rngs(0)
        self.embed = nnx.Embed(words, 8, rngs=rngs)
        self.rnn = nnx.RNN(cell(8, 16, rngs=rngs)) if cell else Cell(rngs, mistake)
        self.out = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, text):
        x, lengths = self.embed(text), (text > 0).sum(1)
        if isinstance(self.rnn, Cell):
            zeros = jnp.zeros((len(text), 16))
            states = jax.lax.scan(self.rnn, (zeros, zeros), x.swapaxes(0, 1))[1].swapaxes(0, 1)
        else:
            states = self.rnn(x, seq_lengths=lengths)
        return self.out(
            states[:, -1] if self.mistake == "last step" else states[jnp.arange(len(text)), lengths - 1]
        )


def lstm_loss(model, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["input_text"]), batch["input_y"])
    return (losses.sum() if model.mistake == "sum" else losses.mean()) + 0.005 * jnp.sum(
        model.out.kernel[...] ** 2
    )


class DecoderBlock(nnx.Module):
    def __init__(self, rngs, mistake=None):
        self.mistake = mistake
        self.before_attention = nnx.LayerNorm(32, epsilon=1e-3, rngs=rngs)
        self.qkv, self.merge = nnx.Linear(32, 96, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        self.before_mlp = nnx.LayerNorm(32, epsilon=1e-5 if mistake == "epsilon" else 1e-3, rngs=rngs)
        self.widen, self.narrow = nnx.Linear(32, 128, rngs=rngs), nnx.Linear(128, 32, rngs=rngs)

    def __call__(self, x):
        rows, length, _ = x.shape
        q, k, v = (
            y.reshape(rows, length, 2, 16) for y in jnp.split(self.qkv(self.before_attention(x)), 3, -1)
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores = scores if self.mistake == "scale" else scores / 4
        future = 1 - jnp.tri(length)
        scores += future * (1e9 if self.mistake == "mask sign" else -1e9)
        heads = jnp.einsum("bhqk,bkhd->bhqd", nnx.softmax(scores), v)
        x += self.merge((heads if self.mistake == "merge" else heads.swapaxes(1, 2)).reshape(x.shape))
        activation = nnx.gelu if self.mistake == "gelu" else nnx.relu
        return x + self.narrow(activation(self.widen(self.before_mlp(x))))


class Gpt(nnx.Module):
    """A mistake in a block is in the second."""

    def __init__(self, mistake=None):
        self.mistake, rngs = mistake, nnx.Rngs(0)
        self.embed, self.place = nnx.Embed(512, 32, rngs=rngs), nnx.Param(jnp.zeros((32, 32)))
        self.blocks = nnx.Sequential(DecoderBlock(rngs), DecoderBlock(rngs, mistake))
        self.final = nnx.LayerNorm(32, epsilon=1e-3, rngs=rngs)

    def __call__(self, tokens):
        x = self.blocks(self.embed(tokens) + self.place[: tokens.shape[1]])
        return self.embed.attend(x if self.mistake == "final norm" else self.final(x))


def gpt_loss(model, batch):
    tokens = batch["Placeholder"]
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()
