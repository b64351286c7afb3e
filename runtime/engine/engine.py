"""The engine: it loads a build, and turns prompts into requests for its scheduler."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from runtime.engine.prompts import Prompts
from runtime.engine.reply import Reply
from runtime.engine.tenant_registry import Tenant, TenantRegistry
from runtime.engine.thought_constraint import ThoughtConstraint
from runtime.executor.device import Device, open_devices
from runtime.executor.step import Step
from runtime.format.builds import is_build, named_build
from runtime.format.delta_source import DeltaSource
from runtime.format.manifest import Manifest
from runtime.scheduler.cache_sizes import DeviceMemory
from runtime.scheduler.kv_cache import CachedSequence
from runtime.scheduler.limits import Limits, Window
from runtime.scheduler.request import GenerationParams, GenerationRequest, Prompt
from runtime.scheduler.sampling import AnswerConstraint, Constraint, Floats, Sampler, Sampling
from runtime.scheduler.scheduler import Scheduler
from runtime.scheduler.speculation.drafter import Drafter
from runtime.scheduler.speculation.settings import Speculation
from runtime.scheduler.speculation.speculator import Speculator
from runtime.system.errors import IngotError
from runtime.system.files import user_path
from runtime.system.loaded import Listing, LoadedModel
from runtime.text.detokenizer import Detokenizer
from runtime.text.template import Message, Tools, exchange
from runtime.text.thoughts import Thinking, ThoughtParser


def _memories(devices: Sequence[Device], gpu_memory: int | None) -> list[DeviceMemory]:
    """Return what each shard may take. `gpu_memory` is a limit for each GPU."""
    found = []
    for device in devices:
        bounds = [] if device.is_cpu else [each for each in (device.free_memory(), gpu_memory) if each is not None]
        sharing = sum(each.hardware == device.hardware for each in devices)
        found.append(DeviceMemory(min(bounds) // sharing if bounds else None, device.max_buffer))
    return found


class Engine:
    """Runs a build, given by its folder or its name. Threads may share one, and so its steps and its cache."""

    def __init__(
        self,
        build_folder: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        cache_slots: int | None = None,
        window: Window = None,
        deltas: Mapping[str, str | os.PathLike[str] | DeltaSource] | None = None,
        speculation: Speculation | None = None,
        gpu_memory: int | None = None,
    ) -> None:
        is_name = isinstance(build_folder, str) and not is_build(build_folder)
        folder = named_build(str(build_folder)) if is_name else user_path(build_folder)
        self.manifest = manifest = Manifest.load(folder)
        devices = open_devices(manifest, device, threads)
        manifest.verify(folder)
        self.speculation = self._check_speculation(speculation or Speculation())
        if gpu_memory is not None and not (isinstance(gpu_memory, Integral) and gpu_memory > 0):
            raise IngotError(f"gpu_memory is {gpu_memory!r}, but must be a whole number of bytes above 0.")
        self.limits = limits = Limits(manifest, cache_slots, window, _memories(devices, gpu_memory))
        self.max_tokens, self.window = limits.max_tokens, limits.window
        self.step = Step(folder, manifest, devices, limits.capacity, limits.window_capacity, limits.recurrent_states)
        if manifest.pooling:
            self.step.keep_states()
        drafter = Drafter(self.step) if manifest.draft else None
        self.scheduler = Scheduler(self.step, limits, Speculator(limits, drafter))
        self.prompts = Prompts.of_build(folder, manifest, limits)
        self.registry = TenantRegistry(self.scheduler, self.prompts, limits)
        if deltas:
            sources = [each if isinstance(each, DeltaSource) else DeltaSource(each) for each in deltas.values()]
            self.registry.add(dict(zip(deltas, sources, strict=True)))
        self.device_bytes = Counter[str]()  # Of its weights and full caches, by each device's address.
        for at, each in enumerate(devices):
            self.device_bytes[each.hardware.address] += manifest.shard_bytes(at) + limits.shard_bytes[at]
        place, size = str(folder.resolve()), self.device_bytes.total()
        address = manifest.address([each.hardware for each in devices])
        where = address + ", experts on cpu" * bool(manifest.placement.cpu_experts)
        self.listing = Listing(LoadedModel(place, manifest.model, where, size, limits.per_sequence))

    @property
    def tenants(self) -> list[str]:
        return list(self.registry.named)

    def add_tenant(self, name: str, delta: str | os.PathLike[str], *, system_prompt: str | None = None) -> None:
        """Add a tenant, or replace the one of this name. Replies that have begun keep the weights they began with."""
        self.registry.add({name: DeltaSource(delta, system_prompt=system_prompt)})

    def remove_tenant(self, name: str) -> None:
        self.registry.remove(name)

    def logits(self, token_ids: Iterable[int], *, tenant: str | None = None, generated: int = 0) -> Floats:
        """Return logits `[len(token_ids), vocabulary]`. Thresholds prune the last `generated` tokens, as in a reply."""
        found = self.registry.find(tenant)
        tokens = found.prompts.checked(token_ids)
        self.limits.max_new_tokens(len(tokens))
        if not (isinstance(generated, Integral) and 0 <= generated <= len(tokens)):
            raise IngotError(f"generated is {generated!r}, but must be a whole number from 0 to {len(tokens)}.")
        sequence = self.scheduler.new_sequence(found.key)
        try:
            return self.scheduler.prefill(sequence, tokens, len(tokens), generated)
        finally:
            self.scheduler.free(sequence)

    def chat(
        self,
        messages: Sequence[Message],
        sampling: Sampling | None = None,
        *,
        tenant: str | None = None,
        thinking: Thinking | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        **options: Any,
    ) -> Reply:
        """Return the assistant's next turn, or the rest of its last. The options are `generate`'s."""
        if not isinstance(thinking := thinking or Thinking(), Thinking):
            raise IngotError(f"thinking is {thinking!r}. Give a Thinking, as in Thinking(enabled=False).")
        found = self.registry.find(tenant)
        prompts = found.prompts.with_variables({**thinking.template_variables, **(chat_template_kwargs or {})})
        options["thought_budget"] = thinking.max_tokens
        has_calls = any(isinstance(each, Mapping) and each.get("tool_calls") for each in messages)
        if schema is None and not (tools or has_calls) and tool_choice == "auto":
            prompt = self.chat_prompt(prompts, messages, continues=continue_final_message)
            return self.reply(found, prompt, sampling, **options)
        from runtime.engine import calls  # It needs pydantic, which is slow to import.

        form, shown = calls.read_format(schema, tools, tool_choice)
        if shown or has_calls:
            found.grammars.need_call_format()
        messages = calls.with_calls(messages) if has_calls else messages
        prompt = self.chat_prompt(prompts, messages, shown, continue_final_message)
        constraints = found.grammars.for_chat(prompt, form, options.get("ignore_eos", False))
        reply = self.reply(found, prompt, sampling, **constraints.reply_options(), **options)
        reply.collector = calls.CallCollector(parser) if (parser := constraints.call_parser()) else None
        return reply

    def generate(
        self,
        prompt: str | Iterable[int],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        reuse_prefix: bool = True,
        tenant: str | None = None,
        speculation: Speculation | None = None,
    ) -> Reply:
        """Continue plain text or token ids. Bad input is refused here; the work starts when the reply is read."""
        found = self.registry.find(tenant)
        prompts = found.prompts
        tokens = prompts.text(prompt, add_special=True) if isinstance(prompt, str) else prompts.checked(prompt)
        return self.reply(
            found,
            Prompt(tokens, self.limits.sinks(), is_continued=isinstance(prompt, str)),
            sampling,
            max_tokens=max_tokens,
            stop=stop,
            ignore_eos=ignore_eos,
            reuse_prefix=reuse_prefix,
            speculation=speculation,
        )

    def check_chat(self, system: Sequence[Message] = (), tenant: str | None = None) -> None:
        """Raise now, before anyone has typed a message, if the model cannot chat with this system prompt."""
        self.chat_prompt(self.registry.find(tenant).prompts, [*system, *exchange("Hello")])

    def chat_prompt(
        self, prompts: Prompts, messages: Sequence[Message], tools: Tools = None, continues: bool = False
    ) -> Prompt:
        """Return a chat's prompt. With a window, its sinks are what comes before the user's first word."""
        if self.manifest.pooling:
            raise IngotError(f"{self.manifest.model} makes embeddings, and cannot chat. Use it for /v1/embeddings.")
        if self.window:
            prompts.check_system(messages)
        prompt = prompts.turn(messages, tools, continues)
        if not self.window:
            return prompt
        return prompt._replace(sinks=self.limits.sinks(prompts.system_length(messages, tools, prompt.tokens)))

    def reply(
        self,
        tenant: Tenant,
        prompt: Prompt,
        sampling: Sampling | None,
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        reuse_prefix: bool = True,
        speculation: Speculation | None = None,
        sequence: CachedSequence | None = None,  # A conversation's own.
        scope: str | None = None,  # A server's client shares cached prefixes only within its scope.
        spelled: Collection[int] = (),  # Special tokens that the text shows.
        bias: Mapping[int, float] | None = None,
        stop_tokens: Collection[int] = (),  # Beside the model's own.
        constraint: AnswerConstraint | None = None,
        thought_budget: int | None = None,
        logprobs: int | None = None,
        prompt_logprobs: bool = False,
    ) -> Reply:
        """Validate the options, and return a reply whose request has not been submitted yet."""
        room = self.limits.max_new_tokens(len(prompt.tokens))
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 1):
            raise IngotError(f"max_tokens is {max_tokens}, but must be a whole number, at least 1.")
        stop = [stop] if isinstance(stop, str) else list(stop)
        if "" in stop:
            raise IngotError("A stop string is empty, and would match at once. Leave it out.")
        prompts = tenant.prompts
        if bias:
            prompts.checked(bias)
        stop += () if ignore_eos else tenant.stops
        stop_tokens = set() if ignore_eos else {*prompts.settings.stop_tokens, *stop_tokens}
        form = prompts.thoughts_after(prompt)
        marks = set(prompts.tokens_in(form.marks)) if form else set()
        whole: Constraint | None = constraint
        if form:
            stop += [form.answer_end] if form.answer_end and not constraint else []  # Calls may follow it.
            if constraint or thought_budget is not None or form.answer_headers:
                whole = ThoughtConstraint(prompts, form, prompt.phase, thought_budget, constraint, stop_tokens)
        if prompts.may_think(prompt) and len(prompt.tokens) <= self.limits.max_sinks:
            prompt = prompt._replace(sinks=len(prompt.tokens))  # However long the thought, the question stays.
        max_tokens = (max_tokens or room) if self.window else min(max_tokens or room, room)
        speculation = self._check_speculation(speculation or self.speculation)
        params = GenerationParams(max_tokens, reuse_prefix, logprobs, prompt_logprobs, speculation)
        settings = (sampling or Sampling()).resolve(prompts.settings.sampling)
        sampler = Sampler(settings, prompt.tokens[-(self.window or 0) :], bias, whole)
        sequence = sequence or self.scheduler.new_sequence(tenant.key, has_owner=False, scope=scope)
        request = GenerationRequest(prompt, sequence, sampler, stop_tokens, params)
        continued = prompt.tokens if prompt.is_continued else ()
        detokenizer = Detokenizer(prompts.tokenizer, continued, {*spelled, *marks}) if prompts.tokenizer else None
        thoughts = ThoughtParser(form, prompt.phase, prompt.is_continued) if form else None
        notice = self._eviction_notice(prompts, prompt)
        return Reply(self.scheduler, request, notice, stop, detokenizer, thoughts, marks - {*spelled})

    def _check_speculation(self, speculation: Speculation) -> Speculation:
        if not isinstance(speculation, Speculation):
            raise IngotError(f'speculation is {speculation!r}. Give a Speculation, as in Speculation(method="off").')
        if speculation.method == "eagle" and not self.manifest.draft:
            advice = "Export the model with --draft and a small model or a head, or use --speculate ngram."
            raise IngotError(f"This build has no draft head. {advice}")
        return speculation

    def _eviction_notice(self, prompts: Prompts, prompt: Prompt) -> str | None:
        """Describe what of the new text is evicted before the reply has begun."""
        recent = self.limits.recent(prompt.sinks)
        first, end = max(prompt.sinks, prompt.turn_start), len(prompt.tokens) - recent
        if first >= end:
            return None
        return (
            f"The prompt has {len(prompt.tokens) - prompt.turn_start} tokens, and the window holds {self.window}. It"
            f" dropped {end - first}{prompts.excerpt(prompt.tokens[first:end])}, so the reply sees the last {recent}."
        )
