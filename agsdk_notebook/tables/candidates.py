"""The candidate search of `--match` and `--dedupe`: each row's nearest rows by cosine similarity.

The work runs on a thread in bounded steps, so that Stop takes effect between two steps. This module needs the `tables`
extra, so import it on use.
"""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agsdk_notebook.errors import InputError
from agsdk_notebook.tables import rows

try:
    from scipy import sparse
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.preprocessing import normalize
except ImportError:
    raise InputError(
        '--match and --dedupe need scikit-learn: run `pip install ".[tables]"` in the agsdk-notebook directory.'
    ) from None

#: A dense or sparse matrix with one row per text.
Vectors = Any

_TEXTS_PER_BATCH = 1000
_SIMILARITIES_PER_BLOCK = 4_000_000
#: Vector components are multiples of 1 / this. Their products and sums are then exact in a float64, in any order, so
#: every machine computes the same similarities and the same ties.
_QUANTIZATION_SCALE = 2**24
#: Chinese and Japanese have no spaces, and many words that are shorter than a trigram.
_IDEOGRAPH_PATTERN = re.compile("[\u3400-\u9fff]")


class Neighbors(NamedTuple):
    """One row's candidates, nearest first."""

    positions: list[int]
    similarities: list[float]


async def find_neighbors(
    corpus: Sequence[str],
    queries: Sequence[str] | None,
    count: int,
    embed: Callable[[list[str]], Any] | None,
    on_progress: Callable[[str], None],
) -> list[Neighbors]:
    """Return the `count` nearest rows of `corpus` for each query. Rows are JSON, and ties are broken by position.

    Args:
        corpus: The rows to search, at least one. They alone give the TF-IDF weights, so that a query's result does
            not depend on the other queries.
        queries: The rows to search for. With None, each row of `corpus` is searched for among the earlier ones.
        count: The maximum number of neighbors.
        embed: A function from texts to vectors, which replaces TF-IDF.
        on_progress: Called with a status message before each step.

    Raises:
        InputError: `embed` raised, or returned invalid vectors.
    """
    batches = _iter_text_batches([*corpus, *(queries or ())], on_progress)
    vectors = await (_embed_texts(batches, embed) if embed else _compute_tfidf(batches, len(corpus)))
    query_vectors = vectors if queries is None else vectors[len(corpus) :]
    corpus_columns = vectors[: len(corpus)].T
    if not embed:
        corpus_columns = await asyncio.to_thread(corpus_columns.tocsr)
    del vectors
    query_count = query_vectors.shape[0]
    block_size = min(max(_SIMILARITIES_PER_BLOCK // len(corpus), 1), _TEXTS_PER_BATCH)

    def search_block(start: int) -> list[Neighbors]:
        block = query_vectors[start : start + block_size]
        # A product of two sparse matrices is several times slower, because its result is nearly dense.
        similarity_rows = block @ corpus_columns if embed else (row.data @ corpus_columns[row.indices] for row in block)
        return [
            _select_nearest(similarities[:position] if queries is None else similarities, count)
            for position, similarities in enumerate(similarity_rows, start)
        ]

    neighbors = []
    for start in range(0, query_count, block_size):
        on_progress(f"Finding candidates: {start:,} of {query_count:,} rows")
        neighbors += await asyncio.to_thread(search_block, start)
    return neighbors


def _iter_text_batches(row_jsons: list[str], on_progress: Callable[[str], None]) -> Iterator[list[str]]:
    """Yield the texts of the rows in batches. A text has the row's values, without their column names."""
    for start in range(0, len(row_jsons), _TEXTS_PER_BATCH):
        on_progress(f"Indexing: {start:,} of {len(row_jsons):,} rows")
        yield [
            " ".join(str(value) for value in rows.iter_leaves(json.loads(row_json)) if value is not None)
            for row_json in row_jsons[start : start + _TEXTS_PER_BATCH]
        ]


async def _compute_tfidf(batches: Iterator[list[str]], corpus_size: int) -> Vectors:
    """Return unit vectors of character trigrams, weighted by their frequency in the first `corpus_size` texts."""
    vectorizer = HashingVectorizer(
        analyzer="char_wb", ngram_range=(3, 3), strip_accents="unicode", alternate_sign=False, norm=None
    )

    def count_trigrams(texts: list[str]) -> Vectors:
        return vectorizer.transform(" ".join([text, *_IDEOGRAPH_PATTERN.findall(text)]) for text in texts)

    def apply_weights(counts: Vectors) -> Vectors:
        vectors = TfidfTransformer(sublinear_tf=True).fit(counts[:corpus_size]).transform(counts, copy=False)
        _quantize_in_place(vectors.data)
        return vectors

    counts = sparse.vstack([await asyncio.to_thread(count_trigrams, batch) for batch in batches])
    return await asyncio.to_thread(apply_weights, counts)


async def _embed_texts(batches: Iterator[list[str]], embed: Callable[[list[str]], Any]) -> Vectors:
    """Return the unit vectors from `embed`. Raise `InputError` if it raises or returns anything else."""
    blocks: list[Vectors] = []
    for batch in batches:
        try:
            result = await asyncio.to_thread(embed, batch)
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise InputError(
                f"The --embed (embed=) function raised {error!r}. Fix it and run the job again."
            ) from error
        try:
            vectors = normalize(np.asarray(result, dtype=np.float64))
        except (TypeError, ValueError):
            vectors = None
        if vectors is None or vectors.shape != (len(batch), (blocks[0] if blocks else vectors).shape[1]):
            received = type(result).__name__ if vectors is None else f"the shape {vectors.shape}"
            raise InputError(
                "The --embed (embed=) function must return one vector of finite numbers per text, all of the same "
                f"length. For a list of {len(batch):,} texts, it returned {received}."
            )
        _quantize_in_place(vectors)
        blocks.append(vectors.astype(np.float32))  # Lossless after quantization.
    return await asyncio.to_thread(np.vstack, blocks, dtype=np.float64)


def _quantize_in_place(values: NDArray[np.float64]) -> None:
    values *= _QUANTIZATION_SCALE
    np.rint(values, out=values)
    values /= _QUANTIZATION_SCALE


def _select_nearest(similarities: NDArray[np.float64], count: int) -> Neighbors:
    """Return the `count` largest of `similarities`, and the earliest of equal ones."""
    threshold = np.partition(similarities, -count)[-count] if len(similarities) > count else -np.inf
    positions = np.flatnonzero(similarities >= threshold)
    positions = positions[np.argsort(-similarities[positions], kind="stable")[:count]]
    return Neighbors(positions.tolist(), similarities[positions].round(4).tolist())
