"""Models and their pipeline stages, the loss, and optimizers.

- A *layer* is the smallest piece of a model that a pipeline can place. A *cut* is a boundary
  between two layers, and a *stage* is the layers between two cuts.
- *Parameters* are trained. *State* is buffers and frozen parameters. *Weights* are the arrays
  of both, by name.
- A *micro-batch* is the part of a minibatch that goes through a stage in one pass.
- A *split* stage runs on several devices, with tensor parallelism.
- `grads` are gradients of activations, and `gradients` those of parameters.

A stage owns no weights: its caller passes them to each forward pass, so minibatches in flight can
use different versions. `interface` defines `Model` and `Stage`, `built_in` and `pytorch` implement
them, and `memory` and `tensor_parallel` wrap stages. `layout` packs parameters into flat buffers.
"""
