"""Distributed training for Transformer-XL and the Compressive Transformer.

    prepare, train, evaluate, export, plan, ...   do what the commands do
    load                opens a trained model as a LanguageModel, which scores and generates
    TransformerXL       the language model, for a training loop of your own
    MemoryTransformer   its layers and memory alone, from vectors to vectors

docs/python.md has examples.
"""

import lazy_loader

# Not lazy: the function must replace the subpackage of the same name, which importing it binds.
from txl_dist.train import train as train

# The rest is imported on first use, since the command line must start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
