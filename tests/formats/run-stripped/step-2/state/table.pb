
wBF16"0А 9f^Kq3єЗ≠
+
stateextra/momentF32"(0А 9~йfЩзк
-
statemodel/#model/wF32"(0Р 9√юbью5#