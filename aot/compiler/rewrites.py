"""Rewrites of IREE 3.14's intermediate MLIR, for what none of its flags does."""

import re
from collections.abc import Callable, Iterator, Sequence

# A fast GPU step names its arguments' buffers by slots, so that its commands can serve another call, and it takes its
# temporary memory as one more argument.
_INDIRECT = "--iree-hal-force-indirect-command-buffers"
FAST_STEP_FLAGS = (_INDIRECT, "--iree-torch-externalize-transients")

_ONE_SHOT, _UNRETAINED = 1 << 0, 1 << 6  # Modes of a command buffer, from IREE's runtime.
_COMMANDS = "!vm.ref<!hal.command_buffer>"
_RECORDER = re.compile(
    r"^    vm\.func private @(?P<name>__(?P<entry>\w+)\$async_memoize_apply\w*)\((?P<parameters>.*?)\) ->.*?^    }$",
    re.MULTILINE | re.DOTALL,
)
_SPIRV_MODULE = re.compile(r"^( +)spirv\.module .*?^\1}$", re.MULTILINE | re.DOTALL)


def needed(flags: Sequence[str]) -> Iterator[tuple[str, Callable[[str], str]]]:
    """Yield the rewrites for these flags in order, each after the compiler's phase that it follows."""
    if any("spirv:v1.6" in flag or flag.startswith("--iree-vulkan-target=") for flag in flags):
        yield "executable-targets", mend_spirv
    if _INDIRECT in flags:
        yield "vm", record_decode_once


def _replaced(pattern: str, replacement: str, text: str) -> str:
    text, count = re.subn(pattern, replacement, text)
    assert count, f"The compiler wrote nothing like {pattern}"
    return text


def mend_spirv(text: str) -> str:
    """Make each kernel valid for the target's version of SPIR-V.

    IREE writes a kernel as that version demands, but then labels it with the least version that has its instructions.
    And it leaves out the memory model that cooperative matrices need.
    """
    version = re.search(r'features = "spirv:(v1\.\d)', text)
    assert version
    text = re.sub(r"(requires #spirv\.vce<)v1\.\d", rf"\g<1>{version[1]}", text)
    return _SPIRV_MODULE.sub(lambda each: _with_memory_model(each[0]), text)


def _with_memory_model(module: str) -> str:
    """In Vulkan's memory model, a barrier orders only what is marked as not private, and must itself publish that."""
    if "spirv.KHR.CooperativeMatrix" not in module:
        return module
    for pattern, replacement in [
        (r"GLSL450 (requires #spirv\.vce<v1\.\d, \[)", r"Vulkan \1VulkanMemoryModel, "),
        (r'(spirv\.(?:Load|Store) "Workgroup" [^:]+):', r'\1["NonPrivatePointer"] :'),
        (r"(spirv\.KHR\.CooperativeMatrix(?:Load|Store) .*Major>) :", r"\1, <NonPrivatePointer> :"),
        (r"AcquireRelease\|WorkgroupMemory", r"\g<0>|MakeAvailable|MakeVisible"),
    ]:
        module = _replaced(pattern, replacement, module)
    return module


def record_decode_once(text: str) -> str:
    """Have `run_forward` keep its command buffer, and record another only when a size differs from the last call's.

    IREE keeps one only if every size is known when it compiles, which those of the cache and the tenants are not.
    Its Vulkan driver never lets go of a reusable command buffer. So the other entry points' are made for one use, and
    this one does not hold the weights, which the module does for as long as it can be called.
    """
    is_vulkan, kept = "vulkan-spirv" in text, list[str]()

    def rewrite(recorder: re.Match[str]) -> str:
        name, is_decode = recorder["name"], recorder["entry"].startswith("run_forward")
        mode = _UNRETAINED * is_vulkan if is_decode else _ONE_SHOT
        creation = r"(%\w+ = vm\.call @hal\.command_buffer\.create\([^,]+), [^,]+"
        function = _replaced(creation, rf"%mode = vm.const.i32 {mode}\n\1, %mode", recorder[0])
        if not (is_decode and recorder["parameters"]):  # No size varies in a segment that has no cache.
            return function
        kept.append(name)
        return f"{function}\n{_keeper(name, recorder['parameters'])}"

    text = _RECORDER.sub(rewrite, text)
    for name in kept:
        text = _replaced(rf"(%ref\w* = vm\.call @{re.escape(name)})\(", r"\1_kept(", text)
    return text


def _keeper(recorder: str, parameters: str) -> str:
    """Return a function that calls the recorder unless its arguments, which are all sizes, are the last call's."""
    names, kinds = zip(*re.findall(r"(%\w+): (i32|i64)", parameters), strict=True)
    sizes = [(name, kind, f"@{recorder}_{name[1:]}") for name, kind in zip(names, kinds, strict=True)]
    commands, lines = f"@{recorder}_commands : {_COMMANDS}", list[str]()
    lines += [f"vm.global.ref private mutable {commands}"]
    lines += [f"vm.global.{kind} private mutable {last} : {kind}" for _, kind, last in sizes]
    lines += [f"vm.func private @{recorder}_kept({parameters}) -> {_COMMANDS} attributes {{vm.unwind}} {{"]
    lines += [f"%old = vm.global.load.ref {commands}", f"%same0 = vm.cmp.nz.ref %old : {_COMMANDS}"]
    for at, (name, kind, last) in enumerate(sizes):
        lines += [
            f"%last{at} = vm.global.load.{kind} {last} : {kind}",
            f"%equal{at} = vm.cmp.eq.{kind} %last{at}, {name} : {kind}",
            f"%same{at + 1} = vm.and.i32 %same{at}, %equal{at} : i32",
        ]
    lines += [f"vm.cond_br %same{len(sizes)}, ^reuse, ^record", "^reuse:", f"vm.return %old : {_COMMANDS}", "^record:"]
    lines += [f"%new = vm.call @{recorder}({', '.join(names)}) : ({', '.join(kinds)}) -> {_COMMANDS}"]
    lines += [f"vm.global.store.{kind} {name}, {last} : {kind}" for name, kind, last in sizes]
    return "\n".join([*lines, f"vm.global.store.ref %new, {commands}", f"vm.return %new : {_COMMANDS}", "}"])
