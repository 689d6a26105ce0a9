"""Teach a small GPT to write, one character at a time."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import minigrad
from minigrad import lr, nn, optim
from minigrad.nn.functional import cross_entropy, scaled_dot_product_attention

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 48, 96, 4, 2, 16


class Block(nn.Module):
    """Each position gathers from those before it, and then thinks on its own."""

    def __init__(self):
        super().__init__()
        self.ask = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.think = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        queries, keys, values = self.ask(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        gathered = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.merge(gathered.transpose(1, 2).flatten(2))
        return x + self.think(x)


class GPT(nn.Module):
    """Scores, at each position of a text, every character as the next."""

    def __init__(self, alphabet_size):
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.score = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))
        for table in self.characters, self.positions:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, text):
        x = self.characters(text) + self.positions(minigrad.arange(text.shape[1]))
        return self.score(self.blocks(x))


def loss_on(model, text):
    """How surprised the model is by random passages of the text, in nats per character."""
    starts = minigrad.randint(len(text) - CONTEXT, (BATCH, 1))
    passages = text[starts + minigrad.arange(CONTEXT + 1)]
    return cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())


def train(model, text, steps, prepare):
    schedule = lr.WarmupStableDecay(5e-3, steps // 20, steps // 2, steps - steps // 2)
    optimizer = optim.AdamW(model.parameters(), lr=schedule, betas=(0.9, 0.99))

    @prepare
    def train_step():
        optimizer.zero_grad()
        loss = loss_on(model, text)  # a compiled step draws new passages too
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for step in range(steps):
        loss = train_step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def write(model, window, length, prepare):
    @prepare
    def slide(window):
        odds = (model(window[None])[0, -1] / 0.7).softmax(0)  # a little surer than the model
        return minigrad.cat([window[1:], minigrad.multinomial(odds, 1)])

    for _ in range(length):
        window = slide(window)
        yield window[-1].item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["eager", "static"], default="eager")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's built-in help")
    parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
    parser.add_argument("--length", type=int, default=400, help="characters to write; default: 400")
    args = parser.parse_args()
    prepare = minigrad.compile if args.mode == "static" else lambda function: function
    try:
        source = args.text.read_text("utf-8") if args.text else " ".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    source = " ".join(source.split())
    if args.steps < 1 or len(source) < 20 * CONTEXT:
        parser.error(f"expected at least 1 step, and a text of {20 * CONTEXT} characters")

    alphabet = sorted(set(source))
    codes = {character: code for code, character in enumerate(alphabet)}
    text = minigrad.tensor([codes[character] for character in source])
    train_text, test_text = text.split(len(text) * 9 // 10)

    minigrad.manual_seed(0)
    model = GPT(len(alphabet))
    train(model, train_text, args.steps, prepare)
    with minigrad.no_grad():
        print("".join(alphabet[i] for i in write(model, test_text[:CONTEXT], args.length, prepare)))
        print(f"test loss: {sum(loss_on(model, test_text).item() for _ in range(8)) / 8:.3f}")


if __name__ == "__main__":
    main()
