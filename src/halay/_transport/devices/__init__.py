"""Moves the tensors that lie on a device, such as a GPU. Loading any module here loads torch."""
