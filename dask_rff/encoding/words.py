"""A column of free text, encoded as what a sparse linear model of its hashed words makes of y."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer

from dask_rff.encoding.columns import Column
from dask_rff.inputs.grammar.spelling import is_ascii
from dask_rff.inputs.raw import as_text, decoded
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

N_HASHES = 2**22
# A word counts by its first six letters, which joins its forms. One with a digit counts whole.
_TOKEN = r"\b[^\W\d]*\d\w*|\b\w{1,6}|[!?]"
# Thai, Japanese and Chinese put no spaces between words, so each of their characters counts as one.
_UNSPACED = r"[\p{Thai}\p{Hiragana}\p{Katakana}\p{Han}]"


@saved_as("word_column", "hashes rarities coef")
@dataclass(frozen=True, eq=False)
class Words(Column):
    """Words and pairs of words that are in several rows, each with its weight for each output."""

    hashes: Array
    # The inverse document frequencies.
    rarities: Array
    # Terms × outputs, for scores that are standardised.
    coef: Array
    kind = "text"

    @property
    def suffixes(self) -> list[str]:
        return [f":words{number or ''}" for number in range(self.coef.shape[1])]

    def fill(self, column: pa.Array, label: str, out: Array) -> None:
        out[...] = self.weighted(counts_of(texts_of(column))) @ self.coef

    def weighted(self, counts: Matrix) -> Matrix:
        """Return the TF-IDF rows, of unit length."""
        places = self._padded.searchsorted(counts.indices)
        is_known = self._padded[places] == counts.indices
        values = (1 + np.log(counts.data)) * self.rarities.take(places, mode="clip") * is_known
        shape = counts.shape[0], len(self.hashes)
        terms = scipy.sparse.csr_array((values, places * is_known, counts.indptr), shape, copy=True)
        terms.eliminate_zeros()
        lengths = np.sqrt(terms.power(2).sum(axis=1)) + 1e-30
        return scipy.sparse.diags_array(1 / lengths) @ terms

    @cached_property
    def _padded(self) -> Array:
        return np.append(self.hashes, N_HASHES)

    def describe(self) -> str:
        return f"{len(self.hashes):,} words and pairs of words"


def texts_of(column: pa.Array) -> Array:
    texts = as_text(decoded(column)).fill_null("")
    texts = texts if is_ascii(texts) else pc.replace_substring_regex(texts, _UNSPACED, r" \0 ")
    return texts.to_numpy(zero_copy_only=False)


def counts_of(texts: Array) -> Matrix:
    options = {"n_features": N_HASHES, "alternate_sign": False, "norm": None}
    tokeniser = HashingVectorizer(ngram_range=(1, 2), token_pattern=_TOKEN, **options)
    return tokeniser.transform(texts) if len(texts) else scipy.sparse.csr_array((0, N_HASHES))
