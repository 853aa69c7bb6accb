
wBF16"0€ 9Ές©°ί§p
-
statemodel/#model/wF32"(0€ 9~ιf™ηκ