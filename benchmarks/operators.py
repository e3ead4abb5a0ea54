"""The quality and cost of `--match`, `--dedupe` and `--rank`, with a stub that answers from the gold labels.

The figures show what the algorithms allow, and not what a model achieves.
"""

import json
import math
import random
import re
import time
from collections import Counter, defaultdict

import pandas as pd

from benchmarks.measure import RESULT_HEADER, start_benchmark
from benchmarks.peers import AGSDK, LOTUS
from tests.support.judges import create_match_judge, parse_rows

_MATCH_DATASETS = {"Abt-Buy": "abt_buy", "Amazon-Google": "amazon_google"}
_SUBSET_SIZE = 50
#: LOTUS's cascade needs a retrieval model. This one has TF-IDF of character trigrams, as `--match` does, and no torch.
_LOTUS_RETRIEVAL_CODE = """
del sys.modules["torch"]  # SciPy would take the mock for the real package.
import numpy as np
from lotus.types import CascadeArgs, RMOutput
from sklearn.feature_extraction.text import TfidfVectorizer
vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), sublinear_tf=True).fit([*left.a, *right.b])
class TrigramModel(lotus.models.RM):
    def _embed(self, docs):
        return vectorizer.transform(docs).toarray()
class ExactStore(lotus.vector_store.VS):
    def index(self, docs, embeddings, index_dir):
        self.vectors = embeddings
        self.index_dir = index_dir
    def load_index(self, index_dir):
        raise NotImplementedError
    get_vectors_from_index = load_index
    def __call__(self, query_vectors, K, ids=None):
        similarities = query_vectors @ self.vectors.T
        indices = np.argsort(-similarities)[:, :K]
        return RMOutput(distances=np.take_along_axis(similarities, indices, 1), indices=indices)
lotus.settings.configure(rm=TrigramModel(), vs=ExactStore())
"""
_LOTUS_JOIN_TEMPLATE = "pairs = left.sem_join(right, '{a:left} is the same product as {b:right}'%s)"
_LOTUS_CASCADE_ARGUMENT = (
    ", cascade_args=CascadeArgs(recall_target=0.98, precision_target=0.98, cascade_IS_random_seed=0)"
)
_RANKED_ROW_COUNT = 1000
_RANKING_SEEDS = range(3)
#: With standard normal qualities, the judge orders 87% of random pairs correctly.
_PAIR_NOISE = 0.43
#: In a list, the judge is noisier, and adds up to this bonus for an early position.
_LIST_NOISE = 0.6
_POSITION_BONUS = 0.3
#: Defines tables of product names whose words follow Zipf's law, so that most pairs of rows share a trigram.
_LARGE_TABLES_CODE = """
import itertools, random, pandas as pd
rng = random.Random(0)
syllables = [consonant + vowel for consonant in "bcdfghklmnprstvz" for vowel in ("a", "e", "i", "o", "u", "er", "an")]
words = ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(20_000)]
weights = list(itertools.accumulate(1 / rank for rank in range(10, 20_010)))
def make_table(row_count):
    phrases = (" ".join(rng.choices(words, cum_weights=weights, k=7)) for _ in range(row_count))
    names = [f"{phrase} X{rng.randrange(99999)}" for phrase in phrases]
    return pd.DataFrame({"name": names, "price": [rng.randrange(500) + 0.99 for _ in names]})
left = make_table(10_000)
right = make_table(100_000)
"""


def read_rows(path):
    """Return the table at `path` by its id, and each row as the JSON text that identifies it in a request."""
    table = pd.read_csv(path, index_col="id")
    return table, dict(zip(table.index, map(json.dumps, json.loads(table.to_json(orient="records"))), strict=True))


def run_with_judge(toolkit, make_reply, setup_code, code, result_expression):
    """Run `code` against the stub. Return the value of `result_expression` and the number of requests."""
    with start_benchmark(toolkit) as benchmark:
        benchmark.run_cells(setup_code)
        benchmark.provider.requests.clear()
        benchmark.provider.default_reply = make_reply
        benchmark.run_cells(code)
        return benchmark.kernel.evaluate(result_expression), len(benchmark.provider.requests)


class MatchDataset:
    """Two product lists and their true matches. Rows with equal values cannot be told apart, so they are one row."""

    def __init__(self, directory):
        self.directory = directory
        self.left, self.left_texts = read_rows(directory / "left.csv")
        self.right, self.right_texts = read_rows(directory / "right.csv")
        self.true_ids = list(pd.read_csv(directory / "matches.csv").itertuples(index=False, name=None))
        self.true_pairs = set(self.get_texts(self.true_ids))

    def get_texts(self, id_pairs):
        return [(self.left_texts[left_id], self.right_texts[right_id]) for left_id, right_id in id_pairs]

    def measure_match(self, true_ids, left_ids, right_ids):
        """Return the fraction of `true_ids` that `--match` finds between these rows, and its number of requests."""
        setup_code = "import pandas as pd\n" + "\n".join(
            f"{side} = pd.read_csv({str(self.directory / f'{side}.csv')!r}, index_col='id').loc[{list(ids)}]"
            for side, ids in (("left", left_ids), ("right", right_ids))
        )
        judge = create_match_judge(lambda row, other: (json.dumps(row), json.dumps(other)) in self.true_pairs)
        code = "%%agent --match left right --max-cost $500 -o matches\nThe same product."
        matches, request_count = run_with_judge(AGSDK, judge, setup_code, code, "matches.match.dropna().to_dict()")
        found_pairs = set(self.get_texts(matches.items()))
        return sum(pair in found_pairs for pair in self.get_texts(true_ids)) / len(true_ids), request_count

    def measure_lotus_join(self, true_ids, extra_arguments):
        """Return the fraction of `true_ids` that LOTUS finds between their rows, and its number of requests."""
        true_texts = [tuple(map(_join_values, pair)) for pair in self.get_texts(true_ids)]

        def make_reply(request):
            values = tuple(re.findall("«(.*?)»", request.last_text, re.DOTALL))
            # The cascade also asks for a guess at each left row's match, for which the stub repeats that row.
            return f"Answer: {values in true_texts}" if len(values) == 2 else values[0]

        left_texts, right_texts = map(list, zip(*true_texts, strict=True))
        setup_code = f"left = pd.DataFrame({{'a': {left_texts}}})\nright = pd.DataFrame({{'b': {right_texts}}})"
        pairs, request_count = run_with_judge(
            LOTUS,
            make_reply,
            setup_code + _LOTUS_RETRIEVAL_CODE,
            _LOTUS_JOIN_TEMPLATE % extra_arguments,
            "list(zip(pairs.a, pairs.b))",
        )
        return sum(pair in pairs for pair in true_texts) / len(true_texts), request_count


def _join_values(row_text):
    return " ".join(str(value) for value in json.loads(row_text).values() if value is not None)


def measure_matching(data_directory):
    """Yield the result rows for each pair of product lists, whole and beside LOTUS on a subset."""
    for name, directory_name in _MATCH_DATASETS.items():
        dataset = MatchDataset(data_directory / directory_name)
        recall, request_count = dataset.measure_match(dataset.true_ids, dataset.left.index, dataset.right.index)
        pair_count = len(dataset.left) * len(dataset.right)
        yield (
            f"{name}, {len(dataset.left):,} × {len(dataset.right):,} rows",
            f"{recall:.1%} of the true matches in {request_count:,} requests; there are {pair_count:,} pairs",
        )
        subset = random.Random(0).sample(dataset.true_ids, _SUBSET_SIZE)
        results = {
            AGSDK.name: dataset.measure_match(subset, *zip(*subset, strict=True)),
            "LOTUS's default": dataset.measure_lotus_join(subset, ""),
            "LOTUS's cascade": dataset.measure_lotus_join(subset, _LOTUS_CASCADE_ARGUMENT),
        }
        yield (
            f"{name}, the rows of {_SUBSET_SIZE} random true matches",
            "; ".join(f"{label} {recall:.0%} in {count:,} requests" for label, (recall, count) in results.items()),
        )


def count_pairs(labels):
    return sum(math.comb(count, 2) for count in Counter(labels).values())


def measure_deduplication(data_directory):
    """Return the result row for Cora."""
    path = data_directory / "cora.csv"
    table, row_texts = read_rows(path)
    entities_by_text = defaultdict(set)
    for row in map(json.loads, row_texts.values()):
        entity = row.pop("entity")
        entities_by_text[json.dumps(row)].add(entity)
    judge = create_match_judge(lambda *pair: set.intersection(*(entities_by_text[json.dumps(row)] for row in pair)))
    groups, request_count = run_with_judge(
        AGSDK,
        judge,
        f"import pandas as pd\npapers = pd.read_csv({str(path)!r}, index_col='id').drop(columns='entity')",
        "%%agent --dedupe papers --max-cost $500 -o groups\nThe same paper.",
        "groups.group.tolist()",
    )
    correct_count = count_pairs(zip(groups, table.entity, strict=True))
    f1_score = 2 * correct_count / (count_pairs(groups) + count_pairs(table.entity))
    return f"Cora, {len(table):,} rows", f"pairwise F1 of {f1_score:.3f} in {request_count:,} requests"


def measure_top_rows(toolkit, seed):
    """Return the nDCG@10 of `toolkit` with a noisy judge, and its number of requests."""
    rng = random.Random(seed)
    qualities = [rng.gauss(0, 1) for _ in range(_RANKED_ROW_COUNT)]

    def make_reply(request):
        # The noise depends only on the request, and not on the order in which requests arrive.
        noise_rng = random.Random(f"{seed} {request.last_text}")
        items = list(map(int, re.findall(r"item (\d+)", request.last_text)))
        if toolkit is LOTUS:
            first, second = (qualities[item] + noise_rng.gauss(0, _PAIR_NOISE) for item in items)
            return "Document 1" if first > second else "Document 2"
        scores = {
            item_id: qualities[item] + noise_rng.gauss(0, _LIST_NOISE) - _POSITION_BONUS * item_id / len(items)
            for item_id, item in zip(parse_rows(request)[1], items, strict=True)
        }
        return json.dumps({"order": sorted(scores, key=scores.get, reverse=True)})

    setup_code = (
        f"import pandas as pd\nitems = pd.DataFrame({{'text': [f'item {{n}}' for n in range({len(qualities)})]}})"
    )
    code = "%%agent --rank items --top 10 -o best\nThe best."
    result_expression = "items.text[best.index].tolist()"
    if toolkit is LOTUS:
        code = "best = items.sem_topk('Which {text} is the best?', K=10)"
        result_expression = "best.text.tolist()"
    texts, request_count = run_with_judge(toolkit, make_reply, setup_code, code, result_expression)

    def compute_dcg(values):
        return sum(2**value / math.log2(rank + 1) for rank, value in enumerate(values, 1))

    found_qualities = [qualities[int(text.split()[1])] for text in texts]
    return compute_dcg(found_qualities) / compute_dcg(sorted(qualities, reverse=True)[:10]), request_count


def measure_ranking():
    """Return the result row for the top 10, as means over several tables."""
    results = []
    for toolkit in (AGSDK, LOTUS):
        ndcg, request_count = pd.DataFrame(measure_top_rows(toolkit, seed) for seed in _RANKING_SEEDS).mean()
        results.append(f"{toolkit.name} {ndcg:.3f} in {request_count:,.0f} requests")
    return f"top 10 of 1,000 with a noisy judge: nDCG, mean of {len(_RANKING_SEEDS)} tables", "; ".join(results)


def measure_candidate_search():
    """Yield the result rows for the search of a large job, and for Stop during it."""
    with start_benchmark() as benchmark:
        kernel = benchmark.kernel
        benchmark.run_cells(_LARGE_TABLES_CODE)
        measurement = benchmark.run_cells("%%agent --match left right --preview\nThe same product.")
        peak_megabytes = benchmark.peak_megabytes
        yield (
            "candidates for 10,000 × 100,000 rows",
            f"{measurement.cpu_seconds:.0f} s of CPU; the kernel's peak memory is {peak_megabytes:.0f} MB",
        )
        initial_cpu_seconds = benchmark.cpu_seconds
        execution = kernel.submit("%%agent --match left right\nThe same product.")
        while benchmark.cpu_seconds - initial_cpu_seconds < measurement.cpu_seconds / 2:
            time.sleep(0.1)
        interrupted_at = time.monotonic()
        kernel.interrupt()
        kernel.wait_for_completion(execution)
        yield "Stop halfway through that search", f"the cell ends after {time.monotonic() - interrupted_at:.2f} s"


def generate_tables(data_directory):
    if data_directory:
        rows = [*measure_matching(data_directory), measure_deduplication(data_directory)]
        yield "Matching and deduplication", RESULT_HEADER, rows
    yield "Ranking and candidate search", RESULT_HEADER, [measure_ranking(), *measure_candidate_search()]
