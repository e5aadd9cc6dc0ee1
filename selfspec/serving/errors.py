"""What a client is told of a failure. Each API has its own body for it."""

from selfspec.errors import PromptTooLong, SelfspecError, is_out_of_memory

NO_CONVERSATIONS = "this server keeps nothing between requests, so send the whole conversation"
LONGEST_MESSAGE = 500  # One may quote the client.


class ApiError(SelfspecError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """Of a fault of ours, the client hears only the kind."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):
            return cls(str(error), code="context_length_exceeded")
        if isinstance(error, SelfspecError):
            return cls(str(error))
        if is_out_of_memory(error):
            return cls("the server is out of memory; try again, or with less", status=503)
        return cls(f"the server failed with {type(error).__name__}", status=500)
