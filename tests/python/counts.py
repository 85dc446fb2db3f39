"""For the counts that depend on the device or on the schedule."""


class _AtLeastOne:
    __hash__ = None

    def __eq__(self, count):
        return isinstance(count, int) and count > 0

    def __repr__(self):
        return "at least one"


SOME = _AtLeastOne()
