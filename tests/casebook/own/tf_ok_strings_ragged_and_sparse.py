"""Hashed words, a ragged lookup and a sparse bag of tags feed one head."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"words": "flowing", "tags": "flowing", "head": "flowing"}}


def build():
    tf.random.set_seed(0)
    words, tags, head = (tf.Variable(tf.random.normal(shape)) for shape in [(16, 3), (5, 3), (3, 1)])
    text, bag = (
        tf.constant(["a good film", "dull"]),
        tf.SparseTensor([[0, 0], [0, 1], [1, 0]], tf.constant([1, 4, 2], tf.int64), (2, 2)),
    )

    def step():
        ids = tf.strings.to_hash_bucket_fast(tf.strings.split(text), 16)
        pooled = tf.reduce_mean(tf.gather(words, ids), axis=1) + tf.nn.embedding_lookup_sparse(tags, bag, None, "mean")
        return tf.reduce_mean(tf.square(pooled @ head - 1.0))

    return step, (), {"wrt": {"words": words, "tags": tags, "head": head}}
