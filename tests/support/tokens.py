import torch


def prompt_of(length, seed=0):
    return torch.randint(5, 512, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
