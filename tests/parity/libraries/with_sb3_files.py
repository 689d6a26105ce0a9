"""The `save` and `load` of stable-baselines3."""

import io
import zipfile

import torch
from sides import fill, randn
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import FlattenExtractor

NAMED = [torch.optim.Adam, FlattenExtractor]


def round_trip(kind, environment, width, **options):
    agent = kind("MlpPolicy", environment, policy_kwargs={"net_arch": [8]}, seed=0, **options)
    fill(agent.learn(16).policy)
    agent.save("agent")
    with zipfile.ZipFile("agent.zip") as archive:
        weights = torch.load(io.BytesIO(archive.read("policy.pth")))
    loaded = kind.load("agent", agent.env)
    before, after = agent.get_parameters(), loaded.get_parameters()
    for name in (name for name in before if "optimizer" in name):
        assert before[name]["state"]
        torch.testing.assert_close(after[name]["state"], before[name]["state"], rtol=0, atol=0)
    agent.policy.save("policy.pt")
    spaces = [type(agent.observation_space), type(agent.action_space)]
    with torch.serialization.safe_globals([*spaces, *NAMED, agent.policy._dummy_schedule]):
        policy = type(agent.policy).load("policy.pt")
    torch.testing.assert_close(policy.state_dict(), agent.policy.state_dict(), rtol=0, atol=0)
    actions, _ = loaded.predict(randn(4, width).numpy(), deterministic=True)
    return weights, actions, loaded.learn(16, reset_num_timesteps=False).num_timesteps


def case_ppo():
    return round_trip(PPO, "CartPole-v1", 4, n_steps=16, batch_size=8, n_epochs=1)


def case_dqn():
    return round_trip(DQN, "CartPole-v1", 4, learning_starts=8, buffer_size=64)


def case_sac():
    return round_trip(SAC, "Pendulum-v1", 3, learning_starts=12, buffer_size=64, batch_size=8)
