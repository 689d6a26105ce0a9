"""Learn to balance a pole on a cart, by proximal policy optimization."""

import argparse

import minigrad
from minigrad import lr, nn, optim
from minigrad.distributions import Categorical

CARTS, ROLLOUT, EPOCHS, MINIBATCHES = 32, 64, 4, 4
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2
LONGEST = 500  # steps in a test


def new_carts():
    """For each cart: its position and speed, and its pole's angle and rate of turn."""
    return minigrad.empty(CARTS, 4).uniform_(-0.05, 0.05)


def move(carts, actions):
    """Push each cart left (0) or right (1) for 20 ms. Those that fail are flagged, and restart."""
    gravity, mass, pole_mass, half_length = 9.8, 1.1, 0.1, 0.5
    _, speed, angle, turn = carts.unbind(1)
    sin, cos = angle.sin(), angle.cos()
    push = (20 * actions - 10 + pole_mass * half_length * turn**2 * sin) / mass
    twist = (gravity * sin - push * cos) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    acceleration = push - pole_mass * half_length * twist * cos / mass
    carts = carts + 0.02 * minigrad.stack([speed, acceleration, turn, twist], dim=1)
    failed = (carts[:, 0].abs() > 2.4) | (carts[:, 2].abs() > 0.21)
    return minigrad.where(failed[:, None], new_carts(), carts), failed


def perceptron(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    """A policy, and a critic that predicts the discounted reward to come."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = perceptron(2), perceptron(1)

    def forward(self, carts):
        carts = carts * minigrad.tensor([1, 1, 10, 1])  # angles are small
        return Categorical(logits=self.actor(carts)), self.critic(carts).squeeze(-1)


@minigrad.no_grad()
def act(agent, carts):
    policy, values = agent(carts)
    actions = policy.sample()
    return *move(carts, actions), actions, policy.log_prob(actions), values


@minigrad.no_grad()
def collect(agent, carts, act):
    """Play on. Returns the carts, and the steps with how much better than expected each went."""
    history, rows = [], []
    for _ in range(ROLLOUT):
        moved, *outcome = act(agent, carts)
        history.append((carts, *outcome))
        carts = moved
    advantages, next_values = 0, agent(carts)[1]
    for seen, failed, actions, log_probs, values in reversed(history):
        discount = DISCOUNT * ~failed
        surprise = (1 - DISCOUNT) + discount * next_values - values  # balancing for ever is worth 1
        advantages, next_values = surprise + SMOOTHING * discount * advantages, values
        rows.append((seen, actions, log_probs, advantages, values + advantages))
    return carts, [minigrad.cat(column) for column in zip(*rows, strict=True)]


def update(agent, optimizer, carts, actions, old_log_probs, advantages, returns):
    """Favour the actions that went well, but gain nothing by straying far from the old policy."""
    policy, values = agent(carts)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratios = (policy.log_prob(actions) - old_log_probs).exp()
    gain = minigrad.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = ((values - returns) ** 2 - gain - 0.01 * policy.entropy()).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    optimizer.step()


def mean_lifetime(agent, act):
    carts, standing, steps = new_carts(), minigrad.ones(CARTS, dtype=minigrad.bool), 0
    for _ in range(LONGEST):
        steps += standing.sum().item()
        carts, failed, *_ = act(agent, carts)
        standing &= ~failed
        if not standing.any():
            break
    return steps / CARTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["eager", "static"], default="eager")
    parser.add_argument("--rounds", type=int, default=40, help="default: 40")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    step, learn = map(minigrad.compile, (act, update)) if args.mode == "static" else (act, update)

    minigrad.manual_seed(0)
    agent, carts = Agent(), new_carts()
    schedule = lr.PolynomialDecay(2e-3, args.rounds * EPOCHS * MINIBATCHES)
    optimizer = optim.Adam(agent.parameters(), lr=schedule)
    for done in range(args.rounds):
        if done % 5 == 0:
            print(f"round {done}: balances for {mean_lifetime(agent, step):.1f} steps")
        carts, columns = collect(agent, carts, step)
        for _ in range(EPOCHS):
            for rows in minigrad.randperm(CARTS * ROLLOUT).chunk(MINIBATCHES):
                learn(agent, optimizer, *(column[rows] for column in columns))
    if args.mode == "static":
        print(f"traces of the update: {learn.trace_count}")
    print(f"balances for {mean_lifetime(agent, step):.1f} of {LONGEST} steps")


if __name__ == "__main__":
    main()
