
wBF16"0€ 9ÒÇõ8…üb
-
statemodel/#model/wF32"(0€ 9dd÷×_