"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work."""

from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from selfspec.engine.generation import Generation
from selfspec.engine.results import Chunk
from selfspec.engine.scheduler import Scheduler

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, scheduler: Scheduler) -> None:
        self.model, self.registry = model, CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def family(kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
            names = ["model_name", *labels]
            return kind(f"vllm:{name}", meaning, names, registry=self.registry, **more)

        def gauge(name: str, meaning: str, value: Any) -> None:
            family(Gauge, name, meaning).labels(model).set_function(value)

        def counter(name: str, meaning: str) -> Any:
            return family(Counter, name, meaning).labels(model)

        def histogram(name: str, meaning: str, buckets: list[float] = SECONDS) -> Any:
            return family(Histogram, name, meaning, buckets=buckets).labels(model)

        gauge("num_requests_running", "Texts in the batch", lambda: len(scheduler.running))
        gauge("num_requests_waiting", "Texts in the queue", lambda: len(scheduler.waiting))
        gauge(
            "kv_cache_usage_perc", "Share of the memory for caches that is reserved; 1 is all",
            lambda: scheduler.reserved / scheduler.memory_limit,
        )  # fmt: skip
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        self.queries = counter("prefix_cache_queries", "Tokens of prompts that were looked for")
        self.hits = counter("prefix_cache_hits", "Tokens of prompts that had been read before")
        self.ended = family(Counter, "request_success", "Texts that ended", "finished_reason")
        self.drafts = counter("spec_decode_num_drafts", "Rounds that had a draft")
        self.drafted = counter("spec_decode_num_draft_tokens", "Nodes of drafted trees")
        self.accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens accepted")
        self.accepted_at = family(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "The same, by depth", "position"
        )
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a first token")
        self.between = histogram("inter_token_latency_seconds", "From one round to the next")
        self.per_token = histogram("request_time_per_output_token_seconds", "A text's mean")
        self.queue = histogram("request_queue_time_seconds", "From arrival to joining the batch")
        self.prefill = histogram("request_prefill_time_seconds", "From joining to a first token")
        self.decode = histogram("request_decode_time_seconds", "From the first token to the last")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self.prompt_size = histogram("request_prompt_tokens", "Tokens of a prompt", TOKENS)
        self.reply_size = histogram("request_generation_tokens", "Tokens of a reply", TOKENS)


class Meter:
    """Follows one generation. As in vLLM, each choice of a request counts as a request."""

    def __init__(self, metrics: Metrics, generation: Generation, arrived: float) -> None:
        self._metrics, self._generation, self._arrived = metrics, generation, arrived
        self._last: float | None = None  # When tokens last came.
        self._drafted = self._depth = 0
        self._ended = False

    def saw(self, chunks: list[Chunk]) -> None:
        metrics, stats, now = self._metrics, self._generation.stats, perf_counter()
        if self._last is None:
            self._began(now)
        else:
            metrics.between.observe(now - self._last)
        self._last, drafted = now, stats.num_draft_tokens
        metrics.drafted.inc(drafted - self._drafted)
        self._drafted = drafted
        for chunk in chunks:
            self._count(chunk)
        if result := chunks[-1].result:
            metrics.latency.observe(now - self._arrived)
            metrics.prefill.observe(stats.prefill_seconds)
            metrics.decode.observe(stats.decode_seconds)
            metrics.reply_size.observe(len(result.token_ids))
            if stats.num_decoded_tokens:
                metrics.per_token.observe(stats.decode_seconds / stats.num_decoded_tokens)
            self.end(result.finish_reason)

    def end(self, reason: str) -> None:
        """Only the first call counts."""
        if not self._ended:
            self._ended = True
            self._metrics.ended.labels(self._metrics.model, reason).inc()

    def _began(self, now: float) -> None:
        metrics, generation = self._metrics, self._generation
        metrics.first_token.observe(now - self._arrived)
        metrics.queue.observe(max(generation.joined - self._arrived, 0))
        metrics.prompt_size.observe(size := generation.stats.num_prompt_tokens)
        metrics.prompt_tokens.inc(size)
        metrics.queries.inc(size)
        metrics.hits.inc(generation.cached)

    def _count(self, chunk: Chunk) -> None:
        metrics, accepted = self._metrics, chunk.origin == "accepted"
        metrics.generation_tokens.inc(len(chunk.token_ids))
        metrics.drafts.inc(self._depth == 0 and chunk.origin != "plain")
        if accepted:
            metrics.accepted.inc()
            metrics.accepted_at.labels(metrics.model, self._depth).inc()
        self._depth = self._depth + 1 if accepted else 0
