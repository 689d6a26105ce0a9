"""Teach a recurrent network a few lines, then let a while_loop write them out, all in C++."""

import minigrad
from minigrad import nn, optim
from minigrad.nn.functional import cross_entropy

LINES = ["small is fast.", "trace once, replay often.", "one formula, one clock."]
ALPHABET = sorted(set("".join(LINES)))
END = ALPHABET.index(".")
WIDTH, LONGEST = 48, 40


class Writer(nn.Module):
    """Reads one character, and scores each as the next."""

    def __init__(self):
        super().__init__()
        self.read = nn.Embedding(len(ALPHABET), WIDTH)
        self.recall = nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, character, memory):
        memory = (self.read(character) + self.recall(memory)).tanh()
        return self.score(memory), memory


def encode(text):
    return minigrad.tensor([ALPHABET.index(character) for character in text])


minigrad.manual_seed(0)
writer = Writer()
optimizer = optim.Adam(writer.parameters(), lr=0.01)


@minigrad.compile
def learn(line):
    """A Python loop is unrolled, so there is a trace for each length of line."""
    memory, scores = minigrad.zeros(WIDTH), []
    for character in line[:-1]:
        score, memory = writer(character, memory)
        scores.append(score)
    optimizer.minimize(cross_entropy(minigrad.stack(scores), line[1:]))


@minigrad.compile
@minigrad.no_grad()
def write(first):
    """A while_loop is part of the program, so one trace serves however long the line gets."""

    def unfinished(text, last, memory):
        return (text[last] != END) & (last < LONGEST - 1)

    def extend(text, last, memory):
        score, memory = writer(text[last], memory)
        text[last + 1] = score.argmax()
        return text, last + 1, memory

    start = first.expand(LONGEST), minigrad.tensor(0), minigrad.zeros(WIDTH)
    text, last, _ = minigrad.while_loop(unfinished, extend, start)
    return text, last + 1


for _ in range(100):
    for line in LINES:
        learn(encode(line))
for line in LINES:
    text, length = write(encode(line[0]))
    print("".join(ALPHABET[i] for i in text[:length].tolist()))
print(f"written with {write.trace_count} trace")
