
wBF16"0€ 9Ές©°ί§p
+
stateextra/momentF32"(0€ 9~ιf™ηκ
-
statemodel/#model/wF32"(0 9~ιf™ηκ