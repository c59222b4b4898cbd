import warnings

import torch


def save(repository, name, config, module, *examples):
    """Saves a module as TorchScript, or with torch.export if there are examples of its arguments."""
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    with warnings.catch_warnings(action="ignore"):
        if examples:
            rows = [{0: torch.export.Dim.DYNAMIC} if torch.is_tensor(example) else None for example in examples]
            torch.export.save(
                torch.export.export(module, examples, dynamic_shapes=rows), repository / name / "1/model.pt2"
            )
        else:
            torch.jit.save(torch.jit.script(module), repository / name / "1/model.pt")
    return repository / name


def tensors(kind, *names, datatype="FP32", more=""):
    return "".join(f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: -1 {more} }}\n' for name in names)
