from halay.ray import ElasticRayExecutor as ElasticRayExecutor
