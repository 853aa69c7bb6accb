"""PaddlePaddle and PaddleNLP."""
