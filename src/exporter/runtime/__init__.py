"""What uses a finished package. Only these modules load ONNX Runtime or GenAI."""
