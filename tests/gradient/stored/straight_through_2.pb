j
xy"Call*
netB
ab"Floor:aBb*>
backward_netB.
b_grada_grad"Copy:a:b:b_gradBa_grad
y
yloss"MulÀ>