"""The sampler of an elastic job."""

from halay.torch.elastic._sampler import ElasticSampler

__all__ = ["ElasticSampler"]
