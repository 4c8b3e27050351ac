"""Elastic training, which is not supported yet."""

from halay._api.elastic import refuse_elastic

__getattr__ = refuse_elastic
