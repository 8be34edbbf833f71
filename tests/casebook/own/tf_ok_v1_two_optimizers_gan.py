"""A TF1 GAN with a var_list for each optimizer."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    v1 = tf.compat.v1

    def script():
        with tf.Graph().as_default(), v1.Session() as session:
            noise, real = v1.placeholder(tf.float32, (None, 2)), v1.placeholder(tf.float32, (None, 2))
            maker, judge = tf.Variable([[0.5, 0.1], [-0.2, 0.8]]), tf.Variable([[0.3], [-0.6]])
            on_fake, on_real = noise @ maker @ judge, real @ judge
            descend = v1.train.GradientDescentOptimizer(0.1).minimize
            judge_step = descend(tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)), var_list=[judge])
            maker_step = descend(tf.reduce_mean(tf.nn.softplus(-on_fake)), var_list=[maker])
            session.run(v1.global_variables_initializer())
            for _ in range(5):
                session.run(judge_step, {noise: [[1.0, -0.5]], real: [[2.0, 1.0]]})
                session.run(maker_step, {noise: [[0.3, 0.9]]})

    return script, (), {"wrt": None}
