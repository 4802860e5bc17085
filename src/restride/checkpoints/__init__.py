"""Operations on whole models: quantising, dequantising and repacking them, and writing their folders."""
