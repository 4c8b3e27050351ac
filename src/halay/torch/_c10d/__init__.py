"""The torch.distributed back end."""
