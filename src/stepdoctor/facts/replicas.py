"""The replicas of a model in several processes."""


class ReplicaState:
    """At a crash."""
