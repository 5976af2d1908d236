"""What is on the devices."""


class DeviceState:
    """At a crash."""
