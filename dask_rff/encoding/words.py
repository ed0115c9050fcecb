"""Encoding a column of free text as the scores of a linear model on its hashed TF-IDF terms.

A term is a word or a pair of consecutive words. Where spaces and Latin letters do not mark the
words, it is a run of up to four characters instead. It is identified by its hash alone (feature
hashing, Weinberger et al. 2009). The self-tuning models fit the coefficients, in
`tabular/columns/text.py`. `TableEncoder` by itself never chooses this encoder.
"""

import unicodedata
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dask_rff.encoding.columns import ColumnEncoder
from dask_rff.inputs.grammar.column_format import is_ascii
from dask_rff.inputs.raw import as_text, decode_dictionary
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

TermKind: TypeAlias = Literal["words", "characters"]

# The number of hash buckets. A heuristic, on which saved models depend.
N_HASHES = 2**22
# A token is a whole word that has a digit, the first six letters of any other word, "!" or "?".
# Truncation is a crude stemmer, which works in any language.
_TOKEN_PATTERN = r"\b[^\W\d]*\d\w*|\b\w{1,6}|[!?]"
# Thai, Japanese and Chinese put no spaces between words, so each of their characters is a token.
_UNSPACED_CHARACTER_PATTERN = r"[\p{Thai}\p{Hiragana}\p{Katakana}\p{Han}]"
# The longest term of characters. In alphabets it is about a stem, and in Chinese a phrase.
MAX_TERM_CHARACTERS = 4
# The characters of a long number, such as a running id, say nothing of new rows.
_LONG_NUMBER_PATTERN = r"\p{Nd}{3,}"
# Added to a row's norm, so that a text without known terms is not divided by zero.
_NORM_EPSILON = 1e-30


@saved_as("word_column", "hashes", rarities="idf", coef="coef", terms="terms")
@dataclass(frozen=True, eq=False)
class TextColumn(ColumnEncoder):
    """A free-text column, encoded as tfidf(text) @ coef, with one score for each output."""

    # The sorted hashes of the vocabulary: terms that several training rows had.
    hashes: Array
    # Each term's inverse document frequency.
    idf: Array
    # Terms × outputs, scaled so that the scores have about unit variance.
    coef: Array
    terms: TermKind
    kind = "text"

    @property
    def suffixes(self) -> list[str]:
        n_outputs = self.coef.shape[1]
        return [":words" if output == 0 else f":words{output}" for output in range(n_outputs)]

    def encode_into(self, column: pa.Array, label: str, out: Array) -> None:
        term_counts = count_terms(read_texts(column), self.terms)
        out[...] = self.tfidf(term_counts) @ self.coef

    def tfidf(self, counts: Matrix) -> Matrix:
        """Turn n × N_HASHES term counts into the sparse n × terms TF-IDF matrix.

        An entry is (1 + log count) × idf, and each row is then scaled to unit Euclidean norm.
        Terms outside the vocabulary are dropped.
        """
        term_indices = self._hashes_with_sentinel.searchsorted(counts.indices)
        is_known = self._hashes_with_sentinel[term_indices] == counts.indices
        # Unknown terms become zeros in column 0, and are then removed.
        values = (1 + np.log(counts.data)) * self.idf.take(term_indices, mode="clip") * is_known
        term_indices[~is_known] = 0
        tfidf = scipy.sparse.csr_array(
            (values, term_indices, counts.indptr),
            shape=(counts.shape[0], len(self.hashes)),
            copy=True,
        )
        tfidf.eliminate_zeros()
        norms = np.sqrt(tfidf.power(2).sum(axis=1)) + _NORM_EPSILON
        return scipy.sparse.diags_array(1 / norms) @ tfidf

    @cached_property
    def _hashes_with_sentinel(self) -> Array:
        """The hashes and one above all possible ones, so that any search ends at a valid index."""
        return np.append(self.hashes, N_HASHES)

    def describe(self) -> str:
        nouns = "words and pairs of words" if self.terms == "words" else "runs of characters"
        return f"{len(self.hashes):,} {nouns}"


def read_texts(column: pa.Array) -> pa.Array:
    """Return a column as strings, with "" if missing."""
    return as_text(decode_dictionary(column)).fill_null("")


def count_terms(texts: pa.Array, terms: TermKind) -> Matrix:
    """Return the sparse n × N_HASHES counts of each text's terms."""
    from sklearn.feature_extraction.text import HashingVectorizer

    if len(texts) == 0:
        return scipy.sparse.csr_array((0, N_HASHES))
    vectorizer = HashingVectorizer(n_features=N_HASHES, alternate_sign=False, norm=None)
    if terms == "words":
        vectorizer.set_params(ngram_range=(1, 2), token_pattern=_TOKEN_PATTERN)
        if not is_ascii(texts):
            texts = pc.replace_substring_regex(texts, _UNSPACED_CHARACTER_PATTERN, r" \0 ")
    else:
        vectorizer.set_params(ngram_range=(1, MAX_TERM_CHARACTERS), analyzer="char")
        # One character has several encodings, as with accents and full-width forms.
        texts = pa.array([unicodedata.normalize("NFKC", text) for text in texts.to_pylist()])
        texts = pc.replace_substring_regex(texts, _LONG_NUMBER_PATTERN, "000")
    return vectorizer.transform(texts.to_numpy(zero_copy_only=False))
