"""Clusters whose nodes are the pods of a StatefulSet."""
