"""A stock classifier that `CardRewardTrainer` trains on a biased panel's votes, beside other ways to train it."""
