"""The trial of a candidate: which two versions are compared, and who gets which."""

from hashlib import sha256

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.jsontext import canonical
from evalship.suite import Suite, load_suite


class Trial(Struct, frozen=True):
    suite: str  # The present suite's name, under which both sides are traced.
    present: str  # The two versions.
    candidate: str
    share: float
    shadow: bool

    @classmethod
    def of(cls, suite: Suite, candidate: Suite) -> "Trial":
        """Takes a suite that has a `candidate`, and what `load_candidate` gave for it."""
        settings = suite.settings.candidate
        assert settings is not None
        return cls(suite.name, suite.version, candidate.version, settings.share, settings.shadow)

    @property
    def id(self) -> str:
        """It leaves out the share, so that the evidence so far still counts when that rises."""
        terms = [self.suite, self.present, self.candidate, self.shadow]
        return sha256(canonical(terms)).hexdigest()[:16]

    def chooses(self, unit: bytes) -> bool:
        """Whether a user, a session or a lone request is in the candidate's share.

        Its place between 0 and 1 does not depend on the share, so raising that moves nobody back.
        It does depend on the candidate, so that the same users do not try every one.
        """
        place = sha256(self.candidate.encode() + unit).digest()
        return int.from_bytes(place[:6]) < self.share * 2**48


def load_candidate(suite: Suite) -> Suite:
    """The suite that this one's `candidate` names. Raises UsageError if it cannot be tried."""
    with suite.errors_at("candidate", "suite"):
        if (path := suite.sources.candidate) is None:
            raise UsageError('"candidate.suite" is not a path.')
        if suite.path and path.resolve() == suite.path.resolve():
            raise UsageError("a suite cannot be its own candidate. Name a file with the change.")
        return load_suite(path)
