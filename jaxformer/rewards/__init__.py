"""Rewards: functions of a prompt's record and a completion, for online training and for the task `reward`."""

from jaxformer.rewards.reward import Completion, Reward

__all__ = ["Completion", "Reward"]
