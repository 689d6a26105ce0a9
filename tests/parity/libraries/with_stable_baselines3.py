import numpy as np
import torch
from sides import fill, gradients, randn
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

ON_POLICY = {"n_steps": 32}
OFF_POLICY = {"learning_starts": 16, "batch_size": 8, "buffer_size": 100}


def agent(kind, environment, **options):
    options["policy_kwargs"] = {"net_arch": [16, 16]}
    return kind("MlpPolicy", environment, seed=0, device="cpu", **options)


def learned(model):
    """Random streams differ, so only this much can be compared: it learns, saves and loads."""
    before = model.policy.parameters_to_vector()
    after = model.learn(64).policy.parameters_to_vector()
    assert np.isfinite(after).all() and (after != before).mean() > 0.25
    model.save("agent.zip")
    loaded = type(model).load("agent.zip", model.get_env())
    assert (loaded.policy.parameters_to_vector() == after).all()
    return loaded.learn(32, reset_num_timesteps=False).num_timesteps, list(
        model.policy.state_dict()
    )


def judged(model, observations, actions):
    results = fill(model.policy).evaluate_actions(observations, actions)
    sum(each.sum() for each in results).backward()
    return results, gradients(model.policy), model.predict(observations.numpy(), deterministic=True)


def case_ppo_with_discrete_actions():
    model = agent(PPO, "CartPole-v1", batch_size=16, n_epochs=2, **ON_POLICY)
    return judged(model, randn(5, 4), (randn(5) > 0).long()), learned(model)


def case_ppo_with_continuous_actions():
    model = agent(PPO, "Pendulum-v1", batch_size=16, n_epochs=2, **ON_POLICY)
    return judged(model, randn(5, 3), randn(5, 1)), learned(model)


def case_a2c_with_state_dependent_noise():
    model = agent(A2C, "Pendulum-v1", use_sde=True, **ON_POLICY)
    return judged(model, randn(5, 3), randn(5, 1)), learned(model)


def case_dqn():
    """With only random actions, which NumPy draws, a whole run is the same on both sides."""
    exploring = {"exploration_final_eps": 1.0, "target_update_interval": 8}
    model = agent(DQN, "CartPole-v1", learning_rate=1e-2, **exploring, **OFF_POLICY)
    fill(model.policy)
    return learned(model), model.policy.state_dict(), model.q_net(randn(5, 4))


def case_sac():
    model, observations = agent(SAC, "Pendulum-v1", **OFF_POLICY), randn(5, 3)
    actions = fill(model.policy).actor(observations, deterministic=True)
    results = *model.critic(observations, actions), model.actor.action_dist.log_prob(actions / 2)
    found = torch.autograd.grad(sum(x.sum() for x in results), list(model.actor.parameters()))
    return results, found, learned(model)


def case_td3():
    model = agent(TD3, "Pendulum-v1", **OFF_POLICY)
    return fill(model.policy)(randn(5, 3)), learned(model)
