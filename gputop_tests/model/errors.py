"""The one exception that reaches users."""


class UserError(Exception):
    """Bad usage or input. The message says what failed, why and what to do, and is shown without a traceback."""
