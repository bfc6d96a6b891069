def tuned(model):
    return model
