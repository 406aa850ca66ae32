"""Splits a run's texts into jobs, which are distributed over processes and checkpointed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from geomhooks.experiment.checkpointing import Checkpoint, CheckpointStore
from geomhooks.experiment.conditions import ConditionGroup
from geomhooks.experiment.distributed import all_reduce_sum, get_process_count, get_rank
from geomhooks.experiment.generation.decoding import (
    NO_TOKEN,
    Continuations,
    DecodingConfig,
    Request,
    decode_requests,
)
from geomhooks.experiment.generation.edits import DecoderKind, HeadEditor, select_decoder
from geomhooks.experiment.generation.sampling import Prompt

# The most texts that an interrupted run loses. It must not depend on `batch_size`, so that a run
# that ran out of memory can resume with a smaller one.
_MAX_JOB_SIZE = 1024


def run_jobs(
    config: DecodingConfig,
    edits: HeadEditor,
    groups: Sequence[ConditionGroup],
    prompts: Sequence[Prompt],
    store: CheckpointStore,
    progress: Callable[[int], object] | None = None,
) -> tuple[Continuations, int]:
    """Continues each prompt under each group. Every process must call it, and gets every text.

    Returns:
        The texts by group and then by prompt, and how many of them came from checkpoints.
    """
    jobs = list(_create_jobs(groups, prompts))[get_rank() :: get_process_count()]
    total_count, decoded_count, resumed_count = sum(map(len, jobs)), 0, 0

    def report_progress() -> None:
        if progress is not None:
            progress((decoded_count + resumed_count) * len(prompts) // total_count)

    def decode_job(texts: Continuations) -> Checkpoint:
        nonlocal decoded_count
        for batch in decode_requests(config, edits, texts.requests):
            texts.update(batch)
            decoded_count += len(batch.requests)
            report_progress()
        return {"tokens": texts.tokens, "sums": texts.sums}

    requests = [_create_request(prompt, group) for group in groups for prompt in prompts]
    output = Continuations(requests, config.new_tokens)
    for job in jobs:
        texts, previous_count = Continuations(job, config.new_tokens), decoded_count
        key = store.compute_key(condition for _, condition in job)
        prompt_keys = [(prompt.key, condition.instruction) for prompt, condition in job]
        checkpoint = store.load_or_compute(key and (key, prompt_keys), partial(decode_job, texts))
        if decoded_count == previous_count:
            texts.tokens, texts.sums = checkpoint["tokens"], checkpoint["sums"]
            resumed_count += len(job)
            report_progress()
        output.update(texts)

    # The texts of other processes are `NO_TOKEN` here, so the offset makes them 0.
    output.tokens = all_reduce_sum(output.tokens - NO_TOKEN) + NO_TOKEN
    output.sums = all_reduce_sum(output.sums)
    return output, int(all_reduce_sum(torch.tensor(resumed_count)))


def _create_request(prompt: Prompt, group: ConditionGroup) -> Request:
    condition = prompt.select_condition(group)
    instruction = condition.instruction
    return Request(prompt if instruction is None else prompt.instructed[instruction], condition)


def _create_jobs(
    groups: Sequence[ConditionGroup], prompts: Sequence[Prompt]
) -> Iterator[list[Request]]:
    """Groups that can share forward passes share jobs. Each process gets equally many jobs."""
    partition: dict[object, list[ConditionGroup]] = defaultdict(list)
    for group in groups:
        kinds = frozenset(map(select_decoder, group.conditions))
        partition[group if DecoderKind.SEPARATE in kinds else kinds].append(group)
    by_length = torch.tensor([len(prompt.token_ids) for prompt in prompts]).argsort(stable=True)
    for job_groups in partition.values():
        max_prompts = max(1, _MAX_JOB_SIZE // len(job_groups))
        jobs_per_process = math.ceil(len(prompts) / (max_prompts * get_process_count()))
        for indices in filter(len, by_length.tensor_split(jobs_per_process * get_process_count())):
            yield [_create_request(prompts[i], g) for i in indices.tolist() for g in job_groups]
