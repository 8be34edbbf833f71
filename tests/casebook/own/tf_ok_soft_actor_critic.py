"""Three losses on one persistent tape, a learned temperature, and a Polyak update of the target."""

import tensorflow as tf

EXPECT = {"kind": [], "parameters": {"actor": "flowing", "critic": "flowing", "heat": "flowing"}, "own_backward": True}


def build():
    tf.random.set_seed(0)
    actor, critic, heat = tf.Variable(tf.random.normal((3, 1))), tf.Variable(tf.random.normal((4, 1))), tf.Variable(0.0)
    target, states, taken = tf.Variable(critic), 0.3 * tf.random.normal((6, 3)), tf.random.uniform((6, 1))

    def step():
        with tf.GradientTape(persistent=True) as tape:
            action = tf.tanh(states @ actor + 0.1 * tf.random.normal((6, 1)))
            log_p = -tf.math.log(1.0 - action**2 + 1e-6)
            goal = tf.stop_gradient(1.0 + 0.9 * tf.concat([states, action], 1) @ target - tf.exp(heat) * log_p)
            critic_loss = tf.reduce_mean(tf.square(tf.concat([states, taken], 1) @ critic - goal))
            actor_loss = tf.reduce_mean(tf.exp(heat) * log_p - tf.concat([states, action], 1) @ critic)
            heat_loss = -tf.reduce_mean(heat * tf.stop_gradient(log_p - 1.0))
        for loss, variable in [(critic_loss, critic), (actor_loss, actor), (heat_loss, heat)]:
            variable.assign_sub(0.01 * tape.gradient(loss, variable))
        target.assign(0.99 * target + 0.01 * critic)

    return step, (), {"wrt": {"actor": actor, "critic": critic, "heat": heat}}
