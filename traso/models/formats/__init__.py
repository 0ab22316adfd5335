"""Models in the forms that teams hand over: Hugging Face's, ONNX, TorchScript and torch.export."""
