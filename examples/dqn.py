"""A DQN on CartPole. The agent is a plain object, saved between episodes, replay buffer and all. Needs gymnasium.

python examples/dqn.py runs/dqn
"""

import collections
import copy
import random
import sys
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import nn

import tensorkeep


# A resume finds most classes in the live objects. A new agent's buffer is empty, so this one must be registered.
@tensorkeep.register
class Transition(NamedTuple):
    state: np.ndarray
    action: int
    reward: float
    next_state: np.ndarray
    done: bool


class Agent:
    def __init__(self, state_size, action_size):
        self.action_size, self.epsilon, self.updates = action_size, 1.0, 0
        self.policy_net = nn.Sequential(
            nn.Linear(state_size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, action_size)
        )
        self.target_net = copy.deepcopy(self.policy_net)
        self.optimizer = torch.optim.Adam(self.policy_net.parameters(), lr=1e-3)
        self.memory = collections.deque(maxlen=1_000_000)

    def act(self, state):
        if random.random() < self.epsilon:
            return random.randrange(self.action_size)
        return int(self.policy_net(torch.from_numpy(state)).argmax())

    def learn(self):
        if len(self.memory) < 64:
            return
        columns = zip(*random.sample(self.memory, 64), strict=True)
        state, action, reward, next_state, done = (torch.as_tensor(np.array(column)) for column in columns)
        with torch.no_grad():
            target = reward.float() + 0.99 * self.target_net(next_state).amax(1) * ~done
        loss = nn.functional.smooth_l1_loss(self.policy_net(state).gather(1, action[:, None])[:, 0], target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.updates += 1
        self.epsilon = max(0.05, self.epsilon * 0.9993)
        if self.updates % 50 == 0:
            self.target_net.load_state_dict(self.policy_net.state_dict())


def train(location):
    random.seed(0)
    torch.manual_seed(0)
    env = gymnasium.make("CartPole-v1")
    agent = Agent(env.observation_space.shape[0], env.action_space.n)
    with tensorkeep.Run(location, save_every=10, keep_last=2, best="score:max") as run:
        run.track(agent=tensorkeep.Attributes(agent))
        for episode in run.steps(80):
            state, _ = env.reset(seed=episode)  # so the environment has no state to save
            score, done, cut_off = 0.0, False, False
            while not (done or cut_off):
                action = agent.act(state)
                next_state, reward, done, cut_off, _ = env.step(action)
                agent.memory.append(Transition(state, action, reward, next_state, done))
                agent.learn()
                state, score = next_state, score + reward
            run.log(episode, score=score, epsilon=agent.epsilon)
            if episode % 10 == 0:
                print(f"episode {episode}: score {score:.0f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
